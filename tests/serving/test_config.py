import pytest

from autoseg.core.errors import InputError
from autoseg.serving.config import read_node_config
from autoseg.serving.node import Node
from tests.serving.fixtures import write_config

MINIMAL_CONFIG = """[listen]
allowed_ae_titles = ["SCANNER"]

[[routes]]
models = ["neck.zip"]
send_to = {host = "127.0.0.1", port = 11113, ae_title = "PLANNING"}
"""


def test_default_host_is_loopback_in_a_file_from_windows(tmp_path):
    (tmp_path / "node.toml").write_text(MINIMAL_CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert read_node_config(tmp_path / "node.toml").listen.host == "127.0.0.1"


def test_allowed_ae_titles_are_required(tmp_path):
    (tmp_path / "node.toml").write_text(MINIMAL_CONFIG.replace('allowed_ae_titles = ["SCANNER"]', ""))
    with pytest.raises(InputError, match=r"listen\.allowed_ae_titles"):
        read_node_config(tmp_path / "node.toml")


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"listen": {"allowed_ae_titles": []}}, "listen.allowed_ae_titles"),
        ({"listen": {"allowed_addresses": ["scanner"]}}, "listen.allowed_addresses.0"),
        ({"listen": {"port": 70000}}, "listen.port"),
        ({"listen": {"port": True}}, "listen.port"),
        ({"listen": {"ae_title": "A" * 17}}, "listen.ae_title"),
        ({"listen": {"settle_second": 3}}, "listen.settle_second"),
        ({"listen": {"tls": {}}}, "listen.tls.certificate"),
        ({"listen": {"tls": {"certificate": "absent.pem"}}}, "listen.tls"),
        ({"routes": [{"match": {"BodyPart": "NECK"}}]}, "routes.0.match.BodyPart"),
        ({"routes": [{"format": "nifti"}]}, "routes.0.format"),
        ({"routes": [{}, {}]}, "routes.1.name"),
        ({"routes": [{"models": ["absent.zip"]}]}, "routes.0.models"),
        ({"watch": {"directory": "absent"}}, "watch.directory"),
        ({"watch": {"directory": "."}}, "watch.directory contains"),
        ({"retention_days": 0}, "retention_days"),
    ],
)
def test_invalid_setting_is_refused_by_key(tmp_path, destination_port, settings, key):
    with pytest.raises(InputError, match=key):
        Node(write_config(tmp_path, destination_port, destination_port, **settings), tmp_path / "work")
    assert not (tmp_path / "work").exists()
