"""The state of an audit, and the rules of its budget, ledger and endings."""
