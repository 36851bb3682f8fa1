import shutil
import socket
import ssl
import subprocess

import pydicom
import pytest

from autoseg.core.errors import InputError
from autoseg.serving.receiver import Receiver
from tests.io.dicom.builders import SyntheticSeries, edit_dicom_file
from tests.serving.fixtures import write_series
from tests.serving.peers import HOST, open_association, run_destination, send_files
from tests.waiting import wait_until


@pytest.mark.parametrize(
    ("listen", "titles", "expected_notice"),
    [
        ({}, {"calling_title": "STRANGER"}, "Calling AE title not recognised"),
        ({}, {"called_title": "OTHER"}, "Called AE title not recognised"),
        ({"allowed_addresses": ["127.0.0.2"]}, {}, "listen.allowed_addresses"),
    ],
)
def test_unknown_caller_is_rejected(start_node, tmp_path, listen, titles, expected_notice):
    node = start_node(listen=listen)
    assert send_files(node.port, write_series(tmp_path).files, **titles) is None
    assert expected_notice in wait_until(lambda: node.get_status().notices)[0].message


def test_association_limit_is_a_transient_rejection(start_node, tmp_path):
    node = start_node(limits={"max_associations": 1}, listen={"allowed_addresses": ["127.0.0.0/8"]})
    datasets = [pydicom.dcmread(write_series(tmp_path).files[0])]
    with open_association(node.port, datasets) as first, open_association(node.port, datasets) as second:
        assert first.is_established
        assert second.acceptor.primitive.result_str == "Rejected Transient"


def test_port_in_use_is_refused_by_key(start_node):
    node = start_node()
    receiver = Receiver(node.config, node.config.listen, node.spool, node.jobs)
    with pytest.raises(InputError, match=r"listen\.port"), receiver.open_port(None):
        pass


def test_acknowledged_instance_is_on_disk_before_the_release(start_node, tmp_path):
    node, dataset = start_node(), pydicom.dcmread(write_series(tmp_path).files[0])
    with open_association(node.port, [dataset]) as association:
        association.send_c_store(dataset)
        (path,) = node.directory.received_directory.rglob("*.dcm")
        assert pydicom.dcmread(path) == dataset


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("keyword", ["SeriesInstanceUID", "StudyInstanceUID", "SOPInstanceUID"])
def test_invalid_uid_is_refused(start_node, tmp_path, keyword):
    node = start_node()
    assert send_files(node.port, write_series(tmp_path, **{keyword: "../../x"}).files[:1]) == [0xC000]
    assert not list(node.directory.received_directory.iterdir())


def test_patient_id_is_not_a_path(start_node, tmp_path):
    node = start_node()
    node.receive_files(write_series(tmp_path, patient="../../x").files[:1])
    assert len(list(node.directory.received_directory.glob("*/*.dcm"))) == 1


@pytest.mark.parametrize(
    ("limits", "expected_statuses"),
    [({"min_free_gb": 1e6}, [0xA700] * 4), ({"max_series_instances": 3, "min_free_gb": 0.01}, [0, 0, 0, 0xA700])],
)
def test_series_with_a_refused_instance_is_not_segmented(start_node, tmp_path, limits, expected_statuses):
    node = start_node(limits=limits)
    assert send_files(node.port, write_series(tmp_path, slice_count=4).files) == expected_statuses
    node.run_worker()
    assert node.get_states() == ["waiting"]


def test_oversized_instance_is_refused_without_being_buffered(start_node, tmp_path, monkeypatch):
    node, buffered_sizes = start_node(limits={"max_instance_mb": 0.1, "min_free_gb": 0.01}), []
    store_instance = node.spool.store_instance
    monkeypatch.setattr(
        node.spool,
        "store_instance",
        lambda transfer, content: buffered_sizes.append(len(content)) or store_instance(transfer, content),
    )
    large_series = SyntheticSeries(size=(2000, 1000), heights=(0,)).write(tmp_path / "large")
    assert send_files(node.port, [*large_series.files, write_series(tmp_path).files[0]]) == [0xA700, 0]
    assert buffered_sizes[0] < 1.2e6


def test_oversized_pdu_closes_the_connection(start_node):
    with socket.create_connection((HOST, start_node().port), timeout=20) as connection:
        connection.sendall(b"\x01\x00" + (2**30).to_bytes(4))
        assert connection.recv(1) == b""


def test_write_error_is_a_failure_status(start_node, tmp_path):
    node = start_node()
    node.directory.received_directory.rmdir()
    node.directory.received_directory.touch()
    assert send_files(node.port, write_series(tmp_path).files[:1]) == [0xA700]


def test_other_storage_classes_are_accepted_without_a_job(start_node, tmp_path):
    node, path = start_node(), write_series(tmp_path).files[0]
    edit_dicom_file(path, SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    node.receive_files([path])
    node.run_worker()
    assert node.get_states() == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_with_client_certificates(start_node, tmp_path, destination_port):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    options = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run([*command.split(), *options], cwd=tmp_path, check=True, capture_output=True)
    tls = {"certificate": "cert.pem", "private_key": "key.pem", "ca_certificates": "cert.pem"}
    destination = {"host": HOST, "port": destination_port, "ae_title": "PLANNING", "tls": tls}
    node, paths = start_node(listen={"tls": tls}, routes=[{"send_to": destination}]), write_series(tmp_path).files
    context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    assert send_files(node.port, paths) is None
    assert send_files(node.port, paths, tls_args=(context, HOST)) is None
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with socket.create_connection((HOST, node.port)):  # a client that never starts its handshake blocks no other
        node.receive_files(paths, tls_args=(context, HOST))
    with run_destination(destination_port, ssl_context=node.config.listen.tls.create_context(tmp_path, "", True)):
        node.run_until_idle()
    assert node.get_states() == ["delivered"]
