"""The actors that carry out an audit."""
