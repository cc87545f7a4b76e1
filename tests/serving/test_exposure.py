"""What `vllm serve` listens on and fetches, by its command line. Images come from a server on loopback."""

import io
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import PIL.Image
import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.multimodal.media import MediaConnector
from vllm.utils.argparse_utils import FlexibleArgumentParser

REDIRECTS = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"


class Images(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        image = io.BytesIO()
        PIL.Image.new("RGB", (3, 2)).save(image, "PNG")
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", f"http://localhost:{self.server.server_port}/image")
        self.end_headers()
        if self.path == "/image":
            self.wfile.write(image.getvalue())

    def log_message(self, *args):
        pass


@pytest.fixture
def images(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with HTTPServer(("127.0.0.1", 0), Images) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


@pytest.fixture
def parse(parser, monkeypatch):
    monkeypatch.setattr(os, "environ", {key: os.environ[key] for key in os.environ.keys() - {REDIRECTS}})
    return lambda *flags: parser.parse_args(["serve", "model", *flags])


def fetch(options, images, path="/image"):
    domains = AsyncEngineArgs.from_cli_args(options).allowed_media_domains
    url = f"http://127.0.0.1:{images.server_port}{path}"
    return MediaConnector(allowed_media_domains=domains).fetch_image(url)


@pytest.mark.parametrize("flags", [(), ("--host", "::1"), ("--host", " LocalHost")])
def test_a_server_for_this_machine_alone_fetches_any_url(images, parse, flags):
    assert fetch(parse(*flags), images, "/moved").size == (3, 2)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "studio.local"])
def test_any_other_fetches_none(images, parse, host):
    with pytest.raises(ValueError, match="--allowed-media-domains"):
        fetch(parse("--host", host), images)
    assert not images.paths


def test_a_host_that_is_named_is_fetched_but_cannot_redirect(images, parse):
    options = parse("--allowed-media-domains", "Example.test", "127.0.0.1 ", "--host", "0.0.0.0")
    assert options.allowed_media_domains == ["example.test", "127.0.0.1"]
    assert fetch(options, images).size == (3, 2)
    with pytest.raises(Exception, match="image"):
        fetch(options, images, "/moved")
    assert images.paths == ["/image", "/moved"]


def test_a_host_in_a_config_file_counts(parse, tmp_path):
    (tmp_path / "options.yaml").write_text("host: 0.0.0.0\n")
    assert parse().host == "127.0.0.1"
    assert parse().allowed_media_domains is None
    assert parse("--config", str(tmp_path / "options.yaml")).allowed_media_domains
