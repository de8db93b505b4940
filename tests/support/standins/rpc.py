"""The base of stand-ins that speak gRPC. Messages are the SDK's own, so protobuf checks their shape."""

import asyncio
import contextlib
import functools

from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.exceptions import StreamTerminatedError
from grpclib.server import Server

from tests.support.standins.service import Refusal, StandIn

STATUSES = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    404: Status.NOT_FOUND,
    409: Status.ALREADY_EXISTS,
    412: Status.FAILED_PRECONDITION,
    429: Status.RESOURCE_EXHAUSTED,
    500: Status.INTERNAL,
    503: Status.UNAVAILABLE,
}


class GrpcStandIn(StandIn):
    """A method named after an RPC answers it: with the reply's fields, or with the stream if one streams."""

    services: tuple

    def authorize(self, method, metadata):
        raise NotImplementedError

    def __mapping__(self):
        return {
            f"/{service.full_name}/{method.name}": Handler(
                functools.partial(self._answer, method),
                Cardinality((method.client_streaming, method.server_streaming)),
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for service in self.services
            for method in service.methods
        }

    async def _answer(self, method, stream):
        try:
            self.authorize(method, stream.metadata)
            handler = getattr(self, method.name)
            if method.server_streaming:
                await handler(stream)
            else:
                fields = await handler(await stream.recv_message())
                await stream.send_message(GetMessageClass(method.output_type)(**fields or {}))
        except Refusal as refusal:
            raise GRPCError(STATUSES[refusal.status], refusal.message) from None
        except (StreamTerminatedError, ConnectionError):
            raise
        except Exception as error:
            self.bugs.append(f"{method.name}: {error!r}")
            raise

    @contextlib.asynccontextmanager
    async def serve(self, listener):
        server = Server([self])
        await server.start(sock=listener)
        yield
        server.close()

    def created(self, fields):
        if self.loses_reply():
            raise Refusal(503, "upstream connection reset")
        return fields

    async def until_cut(self, box, work):
        """Run a stream's work, unless the network or the sandbox's end breaks it first."""
        task = asyncio.ensure_future(work)
        try:
            with box.stream(task.cancel):
                await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise Refusal(503, "connection reset")
        task.result()
