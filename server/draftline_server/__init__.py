"""The gRPC service around the engine, and the command line."""
