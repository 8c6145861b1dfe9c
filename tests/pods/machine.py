"""A virtual machine under software emulation. It has no network device, and takes commands over a serial port."""

import base64
import contextlib
import socket

from tests.support.processes import Process, wait_until
from tests.support.tools import require

_COMMAND_SECONDS = 900


class Machine:
    def __init__(self, port):
        self._port = port

    def run(self, script, *, check=True):
        """Runs a Bash script in the guest, and returns its status, its output and its errors."""
        self._port.write(base64.b64encode(script.encode()) + b"\n")
        self._port.flush()
        status, *streams = self._port.readline().removesuffix(b"\n").split(b" ")
        output, errors = (base64.b64decode(stream).decode(errors="replace") for stream in streams)
        assert not (check and int(status)), f"{script}\nexited {int(status)}\n{output}\n{errors}"
        return int(status), output, errors

    def output(self, script):
        return self.run(script)[1]


@contextlib.contextmanager
def running_machine(kernel, disk):
    path = disk.with_name("port")
    command = [
        *(require("qemu-system-x86_64"), "-accel", "tcg,thread=multi", "-cpu", "Westmere", "-smp", 2, "-m", 3584),
        *("-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot", "-kernel", kernel, "-append"),
        "root=/dev/nvme0n1 rw console=ttyS0 panic=-1 mitigations=off init=/usr/bin/tini -- /usr/local/bin/init",
        *("-drive", f"file={disk},format=raw,if=none,id=disk,cache=unsafe", "-device", "nvme,drive=disk,serial=1"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port"),
        *("-chardev", f"socket,id=port,path={path},server=on,wait=on"),
    ]
    with Process(command, disk.with_name("console.log")) as qemu, socket.socket(socket.AF_UNIX) as connection:
        wait_until(lambda: connection.connect_ex(str(path)) == 0, "qemu's serial port")
        connection.settimeout(_COMMAND_SECONDS)
        with connection.makefile("rwb") as port:
            assert port.readline() == b"ready\n", qemu.logs()
            yield Machine(port)
