"""A small shop, written as an application would be."""

from models.client import Client
from models.order import Order

__all__ = ["Client", "Order"]
