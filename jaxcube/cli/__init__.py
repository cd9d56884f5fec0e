"""The `jaxcube` command: parse arguments, print, show progress."""

from jaxcube.cli._app import app as app
from jaxcube.cli._app import main as main
