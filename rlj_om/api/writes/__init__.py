"""The calls that write: they turn models and keywords into intents, and run them alone or in a transaction."""
