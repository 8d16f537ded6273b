"""What the commands that call a server have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from draftline.v1.inference_pb2_grpc import InferenceServiceStub
from draftline_server.cli.flags import Parser
from draftline_server.errors import Fatal
from draftline_server.settings import DEFAULT_LISTEN, Address


def add_address_flag(parser: Parser) -> None:
    parser.flag("--address", Address.parse, DEFAULT_LISTEN, "the server to call", "HOST:PORT")


@contextmanager
def connect(address: Address) -> Iterator[InferenceServiceStub]:
    with grpc.insecure_channel(str(address)) as channel:
        try:
            yield InferenceServiceStub(channel)
        except grpc.RpcError as error:
            if "failed to connect" in (error.details() or ""):
                raise Fatal(
                    f"nothing answers at {address}: start `draftline serve`, or set --address"
                ) from None
            raise Fatal(f"{error.code().name}: {error.details()}") from None
