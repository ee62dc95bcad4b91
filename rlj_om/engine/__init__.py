"""Operations, as generators of effects: reading, writing and maintaining tables."""
