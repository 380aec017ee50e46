"""Starts Debian's Firefox without a window, under Selenium. Neither of them may download or report anything."""

import os
import socket
from contextlib import contextmanager

from selenium import webdriver

from support.browsers.chromium import font_variables
from support.programs.debian_packages import find_program
from support.programs.tools import find_tool
from support.selection import require_servers

_NO_BACKGROUND_CONNECTIONS = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.safebrowsing.update.enabled": False,
    "browser.topsites.contile.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


@contextmanager
def firefox():
    """Fails at the end if Firefox has tried to reach anything but loopback."""
    require_servers("Firefox")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(find_program("firefox-esr"))
    options.accept_insecure_certs = True  # A test cluster has its own certificate authority.
    options.add_argument("--headless")
    # Without this variable, Firefox ignores the preference that turns off its downloads of settings.
    variables = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"} | font_variables()
    # Selenium Manager, which fetches drivers and sends statistics, runs only if the driver's path is not given.
    service = webdriver.FirefoxService(str(find_tool("geckodriver", "geckodriver")), env=variables)
    # Firefox sends all requests for other hosts to this proxy, which never forwards one.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name, value in (_NO_BACKGROUND_CONNECTIONS | _proxy_preferences(*proxy.getsockname())).items():
            options.set_preference(name, value)
        with webdriver.Firefox(options, service) as driver:
            yield driver
        requests = _requests_to(proxy)
        assert not requests, f"Firefox has tried to reach other hosts: {requests}"


def _proxy_preferences(host, port):
    preferences = {"network.proxy.type": 1, "network.proxy.failover_direct": False, "network.proxy.allow_bypass": False}
    for scheme in ("http", "ssl"):
        preferences |= {f"network.proxy.{scheme}": host, f"network.proxy.{scheme}_port": port}
    return preferences


def _requests_to(proxy):
    proxy.setblocking(False)
    requests = []
    while True:
        try:
            connection, _ = proxy.accept()
        except BlockingIOError:
            return requests
        with connection:
            requests.append(connection.recv(200).partition(b"\r")[0])
