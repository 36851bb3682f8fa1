"""The Verification and Storage SCP."""

import ipaddress
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, cast

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, _config, build_context, evt
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]  # created at import
from pynetdicom.transport import ThreadedAssociationServer

from autoseg.core.errors import InputError
from autoseg.serving.config import ListenConfig, NodeConfig
from autoseg.serving.instances import InstanceRefusedError
from autoseg.serving.jobs import JobQueue
from autoseg.serving.spool import UNRELEASED_SETTLE_FACTOR, Spool, Transfer

# In order of preference. Deflate is absent, because its inflated size has no limit.
_TRANSFER_SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.RLELossless),
    *(uid.JPEGLSNearLossless, uid.JPEG2000, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
]
# Exports include dose reports, plans and screenshots, and many senders stop at the first class that is rejected.
_SOP_CLASSES = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
_MAX_PDU_BYTES = 2**20
_MIN_IDLE_TIMEOUT_SECONDS = 60
_LAST_FRAGMENT = 2  # a bit of the message control header, PS3.8 E.2
_MAX_ERROR_COMMENT_LENGTH = 64


@lru_cache(len(_SOP_CLASSES))
def _build_context(sop_class_uid: str) -> PresentationContext:
    return build_context(sop_class_uid, [*_TRANSFER_SYNTAXES])


def _receive_bytes(connection: socket.socket, byte_count: int) -> bytearray:
    """Replaces `AssociationSocket.recv`, which accepts a PDU of any size and reacquires the GIL every 4 kB."""
    if byte_count > _MAX_PDU_BYTES:
        raise OSError(f"The PDU has {byte_count} bytes, expected at most {_MAX_PDU_BYTES}.")
    content = bytearray()
    while len(content) < byte_count and (chunk := connection.recv(byte_count - len(content))):
        content += chunk
    return content


def _prepare_connection(event: evt.Event) -> None:
    association_socket: Any = event.assoc.dul.socket
    association_socket.recv = partial(_receive_bytes, association_socket.socket)


class _AssociationServer(ThreadedAssociationServer):
    """Checks the address before reading anything, and leaves the TLS handshake to the association's thread."""

    receiver: Receiver

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        assert self.socket is not None
        connection, address = self.socket.accept()
        connection.settimeout(self.ae.network_timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.ssl_context:
            connection = self.ssl_context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.receiver.check_address(client_address[0])


@dataclass
class _AssociationHandler:
    """The event handlers of one association."""

    spool: Spool
    jobs: JobQueue
    caller: str
    transfer: Transfer
    message_bytes: int = 0

    def limit_message_size(self, event: evt.Event) -> None:
        """pynetdicom buffers a whole message, so drop the data past the limit. `Spool` then refuses the instance."""
        if isinstance(event.pdu, P_DATA_TF):
            for item in event.pdu.presentation_data_value_items:
                fragment = cast("bytes", item.presentation_data_value)
                if self.message_bytes > self.spool.max_instance_bytes:
                    item.presentation_data_value = fragment[:1]
                self.message_bytes += len(fragment) - 1
                if fragment[0] & _LAST_FRAGMENT:
                    self.message_bytes = 0

    def store_instance(self, event: evt.Event) -> int | Dataset:
        try:
            self.spool.store_instance(self.transfer, event.encoded_dataset())
        except InstanceRefusedError as error:
            self.jobs.add_notice(f"Refused an instance from {self.caller}: {error}.")
            status = Dataset()
            status.Status, status.ErrorComment = error.status, str(error)[:_MAX_ERROR_COMMENT_LENGTH]
            return status
        return 0

    def commit_release(self, event: evt.Event) -> None:
        """EVT_RELEASED would be too late: it follows the response, after which the sender does not retry."""
        if isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]  # set per event type
            self.spool.close_transfer(self.transfer, is_released=True)

    def close_transfer(self, event: evt.Event) -> None:
        self.spool.close_transfer(self.transfer, is_released=False)

    def report_rejection(self, event: evt.Event) -> None:
        reason = cast("A_ASSOCIATE", event.assoc.acceptor.primitive).reason_str
        self.jobs.add_notice(f"Rejected {self.caller}, which called {self.transfer.called_ae_title!r}: {reason}.")


@dataclass(frozen=True)
class Receiver:
    config: NodeConfig
    listen: ListenConfig
    spool: Spool
    jobs: JobQueue

    @contextmanager
    def open_port(self, ssl_context: ssl.SSLContext | None) -> Iterator[None]:
        _config.LOG_HANDLER_LEVEL = "none"  # a documented setting; the default formats every message
        entity = AE(self.listen.ae_title)
        entity.add_supported_context(Verification)
        entity.require_calling_aet, entity.require_called_aet = list(self.listen.allowed_ae_titles), True
        entity.maximum_associations, entity.maximum_pdu_size = self.config.limits.max_associations, _MAX_PDU_BYTES
        entity.network_timeout = max(_MIN_IDLE_TIMEOUT_SECONDS, UNRELEASED_SETTLE_FACTOR * self.listen.settle_seconds)
        try:
            server = entity.make_server(
                (self.listen.host, self.listen.port),
                ssl_context=ssl_context,
                evt_handlers=[(evt.EVT_CONN_OPEN, _prepare_connection), (evt.EVT_REQUESTED, self._prepare_association)],
                server_class=_AssociationServer,
            )
        except OSError as error:
            raise InputError(
                f"listen.host and listen.port: cannot listen on {self.listen.host}:{self.listen.port} "
                f"({error.strerror}). Choose an address of this machine and a free port."
            ) from error
        assert isinstance(server, _AssociationServer)
        server.receiver = self
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            # AssociationServer.shutdown works only for a server from AE.start_server, which takes no subclass.
            socketserver.BaseServer.shutdown(server)
            entity.shutdown()
            server.server_close()

    def check_address(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        networks = self.listen.allowed_addresses
        if networks is None or any(address in network for network in networks):
            return True
        self.jobs.add_notice(f"Rejected a connection from {address}, which is not in listen.allowed_addresses.")
        return False

    def _prepare_association(self, event: evt.Event) -> None:
        association = event.assoc
        request = cast("A_ASSOCIATE", association.requestor.primitive)
        called_title = request.called_ae_title.strip()
        if any(route.called_ae_title == called_title for route in self.config.routes):
            association.acceptor.ae_title = called_title
        # Contexts of the server would be deep-copied for each association, which is slow for all storage classes.
        requested_classes = {context.abstract_syntax for context in request.presentation_context_definition_list}
        association.acceptor.supported_contexts = list(map(_build_context, requested_classes & _SOP_CLASSES))
        caller = f"{request.calling_ae_title.strip()!r} at {association.requestor.address}"
        handler = _AssociationHandler(self.spool, self.jobs, caller, Transfer(called_title, self.listen.settle_seconds))
        association.bind(evt.EVT_PDU_RECV, handler.limit_message_size)
        association.bind(evt.EVT_C_STORE, handler.store_instance)
        association.bind(evt.EVT_ACSE_RECV, handler.commit_release)
        association.bind(evt.EVT_ABORTED, handler.close_transfer)
        association.bind(evt.EVT_REJECTED, handler.report_rejection)
