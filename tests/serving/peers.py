"""DICOM peers on free loopback ports: pynetdicom in this process, and DCMTK and Orthanc from Debian."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pydicom
from pynetdicom import AE, evt
from pynetdicom.sop_class import RTStructureSetStorage, SegmentationStorage

from autoseg.serving.status import read_node_statuses

HOST = "127.0.0.1"
# Absolute, because pynetdicom installs scripts with the names of DCMTK's.
ECHOSCU, STORESCU, STORESCP = (Path("/usr/bin", name) for name in ("echoscu", "storescu", "storescp"))
ORTHANC = Path("/usr/sbin/Orthanc")
# Orthanc and storescp have no option for the address that they bind. This prefix runs a command in a network namespace
# whose only interface is loopback.
LOOPBACK_ONLY_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate_network():
    return bool(shutil.which("unshare")) and not subprocess.run([*LOOPBACK_ONLY_PREFIX, "true"]).returncode


@contextmanager
def reserve_port():
    """Yield a port that refuses connections until a server with SO_REUSEADDR listens on it.

    The bound socket keeps the system from assigning the port to another process meanwhile.
    """
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind((HOST, 0))
        yield placeholder.getsockname()[1]


def is_node_idle(work_directory):
    (status,) = read_node_statuses(work_directory)
    return not status.receiving_count and all(job.due_time is None for job in status.jobs)


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0


@contextmanager
def open_association(port, datasets, calling_title="SCANNER", called_title="AUTOSEG", **options):
    entity = AE(calling_title)
    for context in {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}:
        entity.add_requested_context(*context)
    association = entity.associate(HOST, port, ae_title=called_title, **options)
    if association.is_established:
        association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        yield association
    finally:
        association.release()


def send_files(port, paths, **options):
    """Return the C-STORE status of each file, or None if there was no association."""
    datasets = list(map(pydicom.dcmread, paths))
    with open_association(port, datasets, **options) as association:
        if not association.is_established:
            return None
        return [association.send_c_store(dataset).Status for dataset in datasets]


@contextmanager
def run_destination(port, get_status=lambda: 0, ssl_context=None):
    """Yield the list of received datasets, including those for which `get_status` returned a failure."""
    datasets = []

    def store_instance(event):
        datasets.append(pydicom.dcmread(BytesIO(event.encoded_dataset())))
        return get_status()

    entity = AE("PLANNING")
    for sop_class in (RTStructureSetStorage, SegmentationStorage):
        entity.add_supported_context(sop_class)
    handlers = [(evt.EVT_C_STORE, store_instance)]
    entity.start_server((HOST, port), block=False, evt_handlers=handlers, ssl_context=ssl_context)
    try:
        yield datasets
    finally:
        entity.shutdown()


def build_storescu_command(port, *paths):
    return list(map(str, [STORESCU, "-aet", "SCANNER", "-aec", "AUTOSEG", "+sd", "+r", "-R", HOST, port, *paths]))


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()
