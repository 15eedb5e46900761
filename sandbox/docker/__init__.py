"""The engine, on Docker. Importing this package is free; importing its modules loads the client."""

SOCKET = "/var/run/docker.sock"
