"""A tiny untrained model, configuration files, and a node whose clock and threads the test controls."""

import json
import time
from types import SimpleNamespace

import torch
from pydicom import uid

from autoseg.inference.model import Model, ModelRecord
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.networks.unet import UNet
from autoseg.serving.database import Database
from autoseg.serving.jobs import JobQueue
from autoseg.serving.node import Node
from autoseg.serving.receiver import Receiver
from autoseg.serving.sender import Sender
from autoseg.serving.spool import Spool
from autoseg.serving.status import NodeStatus
from autoseg.serving.worker import Worker
from tests.io.dicom.builders import SyntheticSeries
from tests.serving.peers import HOST, send_files
from tests.support import make_model_config

SETTLE_SECONDS = 1000


def write_model(path, channel_names=("CT",), optional=(), spacing=(2, 1, 1)):
    """The weights are random, so the mask of "Organ" is an irregular function of every channel."""
    channels = [
        {"name": name, "optional": name in optional, "normalization": {"center": 300, "scale": 300}}
        for name in channel_names
    ]
    config = make_model_config(channels=channels, structures=[{"name": "Organ", "value": 1}], grid={"spacing": spacing})
    network = UNet.from_config(config)
    with torch.no_grad():
        network.head.bias.zero_()
        network.head.weight.copy_(torch.tensor([[1, -1, 1, -1], [-1, 1, -1, 1]]).view_as(network.head.weight) * 100)
    Model(ModelRecord(config=config, training_statistics=TrainingStatistics(channels={})), network).save(path)
    return path


def write_series(directory, modality="CT", patient="P17", frame="1.2.3", slice_count=8, **attributes):
    series = SyntheticSeries(modality, patient, frame, heights=tuple(range(0, 2 * slice_count, 2)))
    return series.write(directory / uid.generate_uid(), **attributes)


def get_referenced_series(structure_set):
    return (
        structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    )


def get_contours(structure_set):
    """The encoded ContourData of each ROI."""
    return [
        [contour.get_item("ContourData").value for contour in roi.get("ContourSequence", ())]
        for roi in structure_set.ROIContourSequence
    ]


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return json.dumps(value)


def write_config(directory, port, destination_port, listen=None, routes=({},), **settings):
    """`listen` and each of `routes` are merged into defaults, which use model.safetensors in `directory`."""
    destination = {"host": HOST, "port": destination_port, "ae_title": "PLANNING"}
    document = {
        "listen": {"host": HOST, "port": port, "allowed_ae_titles": ["SCANNER"], "settle_seconds": SETTLE_SECONDS}
        | (listen or {}),
        "routes": [{"models": ["model.safetensors"], "send_to": destination} | route for route in routes],
        "limits": {"min_free_gb": 0.01},
    } | settings
    path = directory / "node.toml"
    path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in document.items()))
    return path


class SteppedNode:
    """Only the receiver runs by itself. A second instance of one configuration is a restart after a kill."""

    def __init__(self, config_path, stack, monkeypatch):
        node = Node(config_path, config_path.parent / "work", "cpu")
        self.config, self.directory, self.routes = node.config, node.directory, node.routes
        self.port, self.clock_offset = self.config.listen.port, 0.0
        clock = SimpleNamespace(time=lambda: time.time() + self.clock_offset, strftime=time.strftime)
        for module in ("jobs", "spool", "worker"):
            monkeypatch.setattr(f"autoseg.serving.{module}.time", clock)
        self.directory.path.mkdir(parents=True, exist_ok=True)
        self.database = Database(self.directory.database_path)
        stack.callback(self.database.close)
        self.database.create_tables()
        self.spool, self.jobs = Spool(self.directory, self.database, self.config.limits), JobQueue(self.database)
        self.spool.recover(SETTLE_SECONDS)
        stack.enter_context(
            Receiver(self.config, self.config.listen, self.spool, self.jobs).open_port(node.ssl_context)
        )
        self.worker = Worker(self.routes, self.directory, self.database, self.spool, self.jobs)
        self.senders = [
            Sender("AUTOSEG", route.config, route.ssl_context, self.directory, self.jobs) for route in self.routes
        ]

    def receive_files(self, paths, **options):
        assert set(send_files(self.port, paths, **options)) == {0}

    def run_worker(self, elapsed_seconds=SETTLE_SECONDS):
        self.clock_offset += elapsed_seconds
        while self.worker.process_next_job():
            pass

    def run_senders(self):
        for sender in self.senders:
            sender.send_next_result()

    def run_until_idle(self, elapsed_seconds=SETTLE_SECONDS):
        self.run_worker(elapsed_seconds)
        while any([sender.send_next_result() for sender in self.senders]):  # noqa: C419
            pass

    def get_status(self):
        return NodeStatus.from_database(self.directory, self.database)

    def get_states(self):
        return [job.state for job in self.get_status().jobs]
