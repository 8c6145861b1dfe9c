"""Does a kubelet's part for one container, as a local process: volumes, variables and arguments.

Every address that the container would listen on or connect to is moved to loopback.
"""

import base64
import re

from tests.support.gateways import gateway_command
from tests.support.processes import free_port
from tests.support.tools import require
from tests.system.deploy.cluster import Refused
from tests.system.deploy.helm import load_yaml

GATEWAY = "mcp-era-gateway"
_URL = re.compile(r"\b(https?|rediss?)://([^/\s\"']+)")
_LISTENER = re.compile(r"(--(?:admin-)?listen=).*:(\d+)")


def container_named(pod, name):
    spec = pod["spec"]
    return next((item for item in [*spec.get("initContainers", []), *spec["containers"]] if item["name"] == name), None)


class Node:
    def __init__(self, cluster, namespace, folder, start_process):
        self._cluster, self._namespace, self._folder, self._start = cluster, namespace, folder, start_process
        # The loopback port for each `host:port` in a URL. Any other gets a port that nothing listens on.
        self.addresses = {}

    def data(self, kind, name):
        data = self._cluster.get(kind, name, self._namespace)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()} if kind == "secrets" else data

    def variables(self, container):
        def value(variable):
            if "valueFrom" not in variable:
                return variable["value"]
            reference = variable["valueFrom"]["secretKeyRef"]
            try:
                return self.data("secrets", reference["name"])[reference["key"]]
            except Refused:
                if not reference.get("optional"):
                    raise

        values = {variable["name"]: value(variable) for variable in container.get("env", [])}
        return {name: value for name, value in values.items() if value is not None}

    def files(self, pod, container):
        """The text of each mounted file, by its path in the container."""
        volumes, files = {volume["name"]: volume for volume in pod["spec"]["volumes"]}, {}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if source := volume.get("configMap"):
                data = self.data("configmaps", source["name"])
            elif source := volume.get("secret"):
                data = self.data("secrets", source["secretName"])
            elif source := volume.get("downwardAPI"):
                for item in source["items"]:
                    annotation = item["fieldRef"]["fieldPath"].split("'")[1]
                    files[f"{mount['mountPath']}/{item['path']}"] = pod["metadata"]["annotations"][annotation]
                continue
            else:
                continue
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                files[f"{mount['mountPath']}/{item['path']}"] = data[item["key"]]
        return files

    def configuration(self, pod):
        container = container_named(pod, GATEWAY)
        [path] = [word.removeprefix("--config=") for word in container["args"] if word.startswith("--config=")]
        return load_yaml(self.files(pod, container)[path])

    def start_valkey(self, pod):
        """redis-server stands in for valkey-server, which takes the same arguments."""
        container, port = container_named(pod, "valkey"), free_port()
        variables = self.variables(container)
        arguments = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in container["args"]]
        self._start(
            [require("redis-server"), *arguments, "--bind", "127.0.0.1", "--port", port], port=port, cwd=self._folder
        )
        for service in self._cluster.items("services", self._namespace):
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                [exposed] = service["spec"]["ports"]
                assert exposed["targetPort"] == container["ports"][0]["containerPort"]
                self.addresses[f"{service['metadata']['name']}:{exposed['port']}"] = port

    def start_gateway(self, pod):
        """The process has `ports`, from each declared port to its own."""
        container = container_named(pod, GATEWAY)
        ports = {port["containerPort"]: free_port() for port in container.get("ports", [])}
        root, files = self._folder / f"pod-{free_port()}", self.files(pod, container)

        def moved(text):
            text = _URL.sub(lambda url: f"{url[1]}://127.0.0.1:{self.addresses.get(url[2]) or free_port()}", text)
            text = _LISTENER.sub(lambda flag: f"{flag[1]}127.0.0.1:{ports[int(flag[2])]}", text)
            for path in files:
                text = text.replace(path, f"{root}{path}")
            return text

        for path, text in files.items():
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (root / path[1:]).write_text(moved(text))
        variables = {name: moved(value) for name, value in self.variables(container).items()}
        process = self._start(gateway_command(*map(moved, container["args"])), env=variables)
        if ports:
            process.wait_listening(*ports.values())
        process.ports = ports
        return process
