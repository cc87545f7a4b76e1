"""Defaults for a server on someone's own machine: who can reach it, and what they can make it fetch."""

import os
from argparse import ArgumentParser, Namespace
from typing import Any

LOOPBACK = "127.0.0.1"
_THIS_MACHINE = (LOOPBACK, "::1", "localhost")
# To vLLM an empty list allows every host. This matches none, and vLLM quotes it in its 400.
_NO_HOST = "none, until the server is started with --allowed-media-domains"


def secure(parser: ArgumentParser) -> None:
    """Change the defaults of `vllm serve`. vLLM's other commands have no socket for clients."""
    if not {"host", "uds"} <= {action.dest for action in parser._actions}:
        return
    parser.set_defaults(host=LOOPBACK)
    stock_parse = parser.parse_known_args

    def parse_known_args(*args: Any, **kwargs: Any) -> tuple[Namespace, list[str]]:
        options, others = stock_parse(*args, **kwargs)
        _limit_fetching(options)
        return options, others

    # One default depends on another option, and vLLM has no hook that is given the parsed ones.
    parser.parse_known_args = parse_known_args  # type: ignore[assignment, method-assign]


def _limit_fetching(options: Namespace) -> None:
    """A client on another machine could have the server request any address that only the server reaches."""
    options.host = options.host and options.host.strip().lower()
    # vLLM compares them with a URL's host, which it has put in lower case.
    named = [host.strip().lower() for host in options.allowed_media_domains or ()]
    options.allowed_media_domains = named or None
    if options.host not in _THIS_MACHINE:
        options.allowed_media_domains = named or [_NO_HOST]
        # vLLM does not check where a redirect leads.
        os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
