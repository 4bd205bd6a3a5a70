"""The flows page in Chromium, served with TLS, for tests that share a store and a browser."""

import ssl
from contextlib import contextmanager
from urllib.parse import urlencode

import trustme

from tests.flow.server import Server
from tests.flow.workspace import Workspace, sh
from tests.support.browser import check_on_a_phone, open_page, photograph


@contextmanager
def serving(folder):
    """Yield a workspace, its server, and a page that is signed in to that."""
    with Workspace(folder) as workspace, open_page() as page:
        workspace.write(a=sh("true", out=[]))
        authority, pem = trustme.CA(), workspace.folder / "pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(tls := ssl.create_default_context())
        server = Server(workspace, "--tls-cert", pem, tls=tls)
        browser = page.context.browser.new_browser_cdp_session()
        browser.send("Security.setIgnoreCertificateErrors", {"ignore": True})
        page.goto(server.link)
        yield workspace, server, page
        workspace.gate.touch()


class Site:
    """One test's project in the shared store, and the page."""

    def __init__(self, workspace, server, page, project):
        self.workspace, self.server, self.page, self.project = workspace, server, page, project
        workspace.file = workspace.folder / f"{project}.toml"
        workspace.gate.unlink(missing_ok=True)
        workspace.journal.write_text("")

    def write(self, file=None, ttl="30d", **steps):
        self.workspace.write({"project": self.project, "ttl": ttl}, file=file, **steps)

    def open(self, name, **query):
        self.page.goto(f"{self.server.url}#{name}?{urlencode(query)}")

    def open_runs(self):
        self.open("flow", flow=self.project, project=self.project)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def photograph(self, name):
        """Take the page's picture, and check that on a phone nothing sticks out of it."""
        photograph(self.page, name)
        check_on_a_phone(self.page, name)
