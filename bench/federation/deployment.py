"""A Flower deployment on loopback, made by running the commands of docs/flower.md."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from bench.federation.processes import ROOT, Process, free_port, is_listening

HAS_NGINX = shutil.which("nginx", path=os.environ["PATH"] + os.pathsep + "/usr/sbin") is not None


def read_steps() -> dict[int, list[str]]:
    """The shell blocks under each numbered heading of the page."""
    sections = re.findall(r"^## (\d+)\.(.*?)(?=^## |\Z)", (ROOT / "docs/flower.md").read_text(), re.S | re.M)
    return {int(number): re.findall(r"```sh\n(.*?)```", text, re.S) for number, text in sections}


class Deployment(ExitStack):
    """Every machine of the page, sharing one folder. Leaving its ``with`` block ends all their processes.

    Attributes:
        port: Where nodes connect: nginx or, on a machine without it, the SuperLink itself.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.steps, self._started = folder, read_steps(), 0
        self.link_port = free_port()
        self.port = free_port() if HAS_NGINX else self.link_port
        self.nodes: dict[str, Process] = {}

    def shell(self, script: str, **variables: object) -> Process:
        """Run a script in a terminal that is set up as steps 1 and 2 say."""
        self._started += 1
        addresses = {"HOST": "localhost", "LISTEN": "127.0.0.1", "PORT": self.port, "LINK_PORT": self.link_port}
        log = self.folder / f"{self._started}{variables.get('SITE', '')}.log"
        return self.enter_context(Process(self.steps[2][0] + script, log, addresses | variables))

    def start(self, sites: Iterable[str]) -> None:
        """Steps 3 to 7."""
        self.shell(self.steps[3][0]).check()
        self.start_link()
        if HAS_NGINX:
            self.shell(self.steps[5][0]).wait_for(lambda: is_listening(self.port), "nginx listens")
        for site in sites:
            self.make_key(site)
            self.shell(self.steps[7][0], SITE=site).check()

    def start_link(self) -> None:
        self.link = self.shell(self.steps[4][0])
        self.link.wait_for(lambda: is_listening(self.link_port), "the SuperLink listens")

    def make_key(self, site: str) -> None:
        self.shell(self.steps[6][0], SITE=site).check()

    def start_node(self, site: str, data: Path, reading: str = "", port: int | None = None) -> Process:
        self.nodes[site] = self.shell(
            self.steps[8][0], SITE=site, DATA=data, READING=reading, NODE_PORT=free_port(), PORT=port or self.port
        )
        return self.nodes[site]

    def submit(self, **settings: object) -> Process:
        """Step 9, with some lines of the run's settings changed or added."""
        describe, run = self.steps[9]
        self.shell(describe).check()
        app = self.folder / "app/pyproject.toml"
        text = app.read_text()
        for name, value in settings.items():
            key = name.replace("_", "-")
            text = re.sub(rf"^{key} = .*\n", "", text, flags=re.M)
            text += f"{key} = {str(value).lower() if isinstance(value, bool) else repr(value)}\n"
        app.write_text(text)
        return self.shell(run)
