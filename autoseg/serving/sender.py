"""The Storage SCU, which delivers the results of one route."""

import logging
import ssl
from dataclasses import dataclass
from typing import cast

from pydicom import dcmread
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import AE
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from autoseg.serving.config import RouteConfig
from autoseg.serving.database import NodeDirectory
from autoseg.serving.jobs import Job, JobQueue, JobState, compute_retry_delay

logger = logging.getLogger(__name__)

_CONNECTION_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 120
_DUPLICATE_INSTANCE_STATUS = 0x0111  # an earlier attempt succeeded, but its response was lost


@dataclass(frozen=True)
class Sender:
    calling_ae_title: str
    route: RouteConfig
    ssl_context: ssl.SSLContext | None
    directory: NodeDirectory
    jobs: JobQueue

    def send_next_result(self) -> bool:
        """Return whether a result was due. Every attempt sends the same stored file, and so the same UIDs."""
        job = self.jobs.find_job_to_send(self.route.key)
        if job is None:
            return False
        try:
            self._send_result(job)
        except OSError as error:  # also a host name that does not resolve
            self._record_attempt(job, f"is unreachable ({error.strerror})")
        return True

    def _send_result(self, job: Job) -> None:
        path, destination = self.directory.get_result_path(job.series_key, job.id), self.route.send_to
        if not path.exists():
            detail = f"{path} was deleted. Send the series again."
            self.jobs.update_job(job, state=JobState.FAILED, detail=detail, due_time=None)
            logger.error("%s failed. %s", job, detail)
            return
        dataset = dcmread(path)
        entity = AE(self.calling_ae_title)
        entity.connection_timeout = _CONNECTION_TIMEOUT_SECONDS
        entity.dimse_timeout = entity.network_timeout = _RESPONSE_TIMEOUT_SECONDS
        entity.add_requested_context(dataset.SOPClassUID, ImplicitVRLittleEndian)
        tls_args = (self.ssl_context, destination.host) if self.ssl_context else None
        association = entity.associate(
            destination.host, destination.port, ae_title=destination.ae_title, tls_args=tls_args
        )
        if association.is_rejected:
            response = cast("A_ASSOCIATE", association.acceptor.primitive)
            self._record_attempt(job, f"rejected the association ({response.reason_str})")
        elif association.rejected_contexts:
            self._record_attempt(job, f"does not accept {dataset.SOPClassUID.name}")
        elif not association.is_established:
            self._record_attempt(job, "is unreachable, or its TLS settings differ")
        else:
            try:
                if self.jobs.mark_as_sent(job):
                    self._record_attempt(job, _describe_failure(association.send_c_store(dataset).get("Status")))
            except RuntimeError:  # pynetdicom's report of an association that has just ended
                self._record_attempt(job, "aborted the association")
            finally:
                association.release()

    def _record_attempt(self, job: Job, failure: str | None) -> None:
        destination = self.route.send_to
        error = failure and f"{destination.ae_title} at {destination.host}:{destination.port} {failure}."
        self.jobs.finish_sending(job, error)
        if error:
            logger.warning("%s: %s Retrying in %g s.", job, error, compute_retry_delay(job.attempt_count + 1))
        else:
            logger.info("%s: delivered %s.", job, job.result_uid)


def _describe_failure(status: int | None) -> str | None:
    """The peer's ErrorComment is omitted, because it may name the patient."""
    if status is None:
        return "did not respond to C-STORE"
    if status == _DUPLICATE_INSTANCE_STATUS or code_to_category(status) in (STATUS_SUCCESS, STATUS_WARNING):
        return None
    return f"responded with status 0x{status:04X}"
