"""The ledger keeper: the only writer of the store."""
