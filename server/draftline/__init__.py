"""The generated stubs of the gRPC contract."""
