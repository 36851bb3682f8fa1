"""The node's TOML configuration. Relative paths are resolved against the directory of the file."""

import re
import ssl
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, IPvAnyNetwork, StrictFloat, StrictInt, model_validator
from pydicom.datadict import tag_for_keyword

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel


def _check_ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError(f"expected 1 to 16 ASCII characters with no backslash, got {title!r}")
    return title.strip()


def _check_keyword(keyword: str) -> str:
    if tag_for_keyword(keyword) is None:
        raise ValueError(f"expected a DICOM keyword such as BodyPartExamined, got {keyword!r}")
    return keyword


AeTitle = Annotated[str, AfterValidator(_check_ae_title)]
DicomKeyword = Annotated[str, AfterValidator(_check_keyword)]
Port = Annotated[StrictInt, Field(ge=1, le=65535)]
PositiveNumber = Annotated[StrictFloat, Field(gt=0, le=1e6)]
PositiveCount = Annotated[StrictInt, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]


class TlsConfig(FrozenModel):
    """PEM files. A listener with `ca_certificates` requires client certificates."""

    certificate: Text | None = None
    private_key: Text | None = None
    ca_certificates: Text | None = None

    def create_context(self, base_directory: Path, key: str, is_server: bool) -> ssl.SSLContext:
        """`key` names this table in error messages. A client without `ca_certificates` trusts the system's."""
        certificate, private_key, ca_certificates = (
            base_directory / name if name else None
            for name in (self.certificate, self.private_key, self.ca_certificates)
        )
        if not certificate and (is_server or private_key):
            raise InputError(f"{key}.certificate is required. Set it to a PEM file.")
        try:
            purpose = ssl.Purpose.CLIENT_AUTH if is_server else ssl.Purpose.SERVER_AUTH
            context = ssl.create_default_context(purpose, cafile=ca_certificates)
            if certificate:
                context.load_cert_chain(certificate, private_key, password="")  # never prompt
        except OSError as error:
            files = ", ".join(str(path) for path in (certificate, private_key, ca_certificates) if path)
            raise InputError(f"{key}: cannot load {files} ({error}). Use unencrypted PEM files.") from error
        if ca_certificates:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class ListenConfig(FrozenModel):
    host: Text = "127.0.0.1"
    port: Port = 11112
    ae_title: AeTitle = "AUTOSEG"
    allowed_ae_titles: tuple[AeTitle, ...] = Field(min_length=1)
    allowed_addresses: tuple[IPvAnyNetwork, ...] | None = Field(default=None, min_length=1)
    settle_seconds: PositiveNumber = 30
    tls: TlsConfig | None = None


class WatchConfig(FrozenModel):
    directory: Text
    settle_seconds: PositiveNumber = 30


class LimitsConfig(FrozenModel):
    max_instance_mb: PositiveNumber = 1024
    max_series_instances: PositiveCount = 10_000
    max_associations: PositiveCount = 10
    min_free_gb: PositiveNumber = 2


class DestinationConfig(FrozenModel):
    host: Text
    port: Port
    ae_title: AeTitle
    tls: TlsConfig | None = None


class RouteConfig(FrozenModel):
    """Every route that matches a series segments it."""

    name: str = ""
    models: tuple[Text, ...] = Field(min_length=1)
    called_ae_title: AeTitle | None = None  # default: listen.ae_title, and the watched directory
    match: dict[DicomKeyword, str] = Field(default_factory=dict)  # case-insensitive glob patterns
    channel_match: dict[str, dict[DicomKeyword, str]] = Field(default_factory=dict)  # by channel name
    structures: tuple[Text, ...] | None = Field(default=None, min_length=1)
    names: Text | None = None  # a file of local ROI names and colors
    orientation: Text | None = None  # of an nnU-Net model that does not record it
    format: Literal["rtstruct", "seg"] = "rtstruct"
    optional_channel_timeout_seconds: PositiveNumber = 600
    send_to: DestinationConfig

    @property
    def key(self) -> str:
        """Identifies the route in stored jobs, independently of its index and of the destination's address."""
        return self.name or f"{'+'.join(Path(model).name for model in self.models)} to {self.send_to.ae_title}"


class NodeConfig(FrozenModel):
    listen: ListenConfig | None = None
    watch: WatchConfig | None = None
    routes: tuple[RouteConfig, ...] = Field(min_length=1)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    retention_days: PositiveNumber = 30

    @property
    def ae_title(self) -> str:
        return self.listen.ae_title if self.listen else "AUTOSEG"

    @model_validator(mode="after")
    def _check_sources_and_routes(self) -> Self:
        if not self.listen and not self.watch:
            raise ValueError("add a [listen] or a [watch] table")
        keys = [route.key for route in self.routes]
        for index, route in enumerate(self.routes):
            if route.key in keys[:index]:
                raise ValueError(f"routes.{index}.name: two routes are named {route.key!r}; set distinct names")
            if route.called_ae_title and not self.listen:
                raise ValueError(f"routes.{index}.called_ae_title requires a [listen] table")
        return self


def read_node_config(path: Path) -> NodeConfig:
    """Raise an `InputError` that names each invalid key."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct the file.") from error
    return NodeConfig.from_dict(document, path)
