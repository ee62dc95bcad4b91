"""The public interface: models, queries, transactions and connecting."""
