"""The fleet's records, their in-memory cache, and the transactions that change them."""
