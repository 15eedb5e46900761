"""The wire protocols of model servers, and the gateway that speaks them."""
