"""`llmc serve`"""

from __future__ import annotations

import logging
from importlib.util import find_spec
from typing import Any

import click

import llmc
from llmc.cli.common import draft_bundle_option, session_options
from llmc.errors import InputError

log = logging.getLogger("llmc")

_PACKAGES = ("jsonschema", "pydantic", "starlette", "uvicorn")


@click.command("serve")
@click.argument("bundle")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option("--api-key", metavar="KEY", envvar="LLMC_API_KEY", show_envvar=True, help="Require this key of clients.")
@click.option(
    "--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="Accept this Host header too. May be repeated."
)
@click.option("--model-name", metavar="NAME", help="The name that clients use.  [default: the source model's]")
@click.option("--max-queue", type=click.IntRange(0), default=32, show_default=True, help="Requests that may wait.")
@click.option(
    "--repeatable/--no-repeatable",
    default=True,
    help="Reuse the KV cache only where that cannot change a reply.  [default: repeatable]",
)
@session_options
@draft_bundle_option
def command(
    bundle: str,
    host: str,
    port: int,
    api_key: str | None,
    allowed_hosts: tuple[str, ...],
    model_name: str | None,
    max_queue: int,
    repeatable: bool,
    **options: Any,
) -> None:
    """Serve the model in BUNDLE over OpenAI's HTTP API."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(
            f'The server needs {", ".join(missing)}. Run `pip install ".[serve]"` in llmc\'s source folder, '
            f"or beside a runtime-only install, `pip install {' '.join(missing)}`."
        )
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise InputError("The API key must be visible ASCII characters, at least one. Choose another.")
    from llmc.server.app import LOCAL_HOSTS, create_app
    from llmc.server.listening import base_url, build_server, is_local, open_listener

    with open_listener(host, port) as listener, llmc.load(bundle, **options) as session:
        checks_host = is_local(listener) or allowed_hosts
        hosts = LOCAL_HOSTS | {name.lower() for name in (host, *allowed_hosts)} if checks_host else None
        if not is_local(listener) and api_key is None:
            log.warning("Anyone who can reach %s can use the model. Give --api-key to prevent that.", host)
        name = model_name or session.bundle.manifest.model.name
        app = create_app(
            session, model_name=name, api_key=api_key, hosts=hosts, max_queue=max_queue, repeatable=repeatable
        )
        log.info("Serving %s at %s", name, base_url(listener))
        build_server(app).run([listener])
