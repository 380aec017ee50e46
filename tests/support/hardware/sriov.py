"""The kernel's side of SR-IOV, for a fake host. Its sysfs files and links have the real names."""

import os
import select
import shutil
import stat
import threading

PCI = "sys/bus/pci/devices"
LOCAL_USE_MAJOR = 60


class FakeSriovCard:
    """A card whose `sriov_numvfs` and `drivers_probe` are pipes, with a thread that acts on what is written there.

    Each time that they are enabled, its virtual functions get other addresses and IOMMU groups. With `real_nodes`,
    which needs root, the nodes are character devices without a driver: opening one gives ENXIO, unless a cgroup
    refuses it first with EPERM.
    """

    def __init__(self, host, address, total=8, real_nodes=False):
        self._host, self._address, self._real_nodes = host, address, real_nodes
        self._folder = host.root / PCI / address
        self.most_enabled, self.one_group = total, False
        self.writes, self.groups = [], {}
        """What was written to sriov_numvfs, and the IOMMU group of each virtual function by its address."""
        host.write(f"{PCI}/{address}/sriov_totalvfs", f"{total}\n")
        for driver in ("vfio-pci", "dfl-pci"):
            host.write(f"sys/bus/pci/drivers/{driver}/unbind")
        self.make_node("vfio/vfio", 0)
        self._pipes = [self._pipe(self._folder / "sriov_numvfs"), self._pipe(host.root / "sys/bus/pci/drivers_probe")]
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        os.write(self._pipes[0], b"stop\n")
        self._thread.join()
        for pipe in self._pipes:
            os.close(pipe)

    def make_node(self, name, minor):
        node = self._host.write(f"dev/{name}")
        if self._real_nodes:
            node.unlink()
            os.mknod(node, stat.S_IFCHR | 0o666, os.makedev(LOCAL_USE_MAJOR, minor))

    def set_count(self, count):
        self.writes.append(count)
        assert not (count and self.groups), "the kernel answers EBUSY"
        if not count:
            for address, group in self.groups.items():
                shutil.rmtree(self._host.root / PCI / address)
                for node in (f"vfio/{group}", f"vfio/devices/vfio{group}"):
                    (self._host.root / "dev" / node).unlink(missing_ok=True)
            self.groups = {}
            for link in sorted(self._folder.glob("virtfn*"), reverse=True):
                link.unlink()
        for number in range(min(count, self.most_enabled)):
            address = f"{self._address[:8]}{len(self.writes):02x}.{number}"
            group = self.groups[address] = 10 * len(self.writes) + (0 if self.one_group else number)
            self._host.link(f"sys/kernel/iommu_groups/{group}/devices/{address}", f"{PCI}/{address}")
            self._host.link(f"{PCI}/{address}/iommu_group", f"sys/kernel/iommu_groups/{group}")
            self._host.link(f"{PCI}/{address}/physfn", f"{PCI}/{self._address}")
            self._host.link(f"{PCI}/{address}/driver", "sys/bus/pci/drivers/dfl-pci")
            (self._folder / f"virtfn{number}").symlink_to(f"../{address}")

    def _probe(self, address):
        folder, group = self._host.root / PCI / address, self.groups[address]
        assert (folder / "driver/unbind").read_text().strip() == address
        driver = (folder / "driver_override").read_text().strip()
        self._host.write(f"{PCI}/{address}/vfio-dev/vfio{group}/uevent", f"DEVNAME=vfio/devices/vfio{group}\n")
        self.make_node(f"vfio/{group}", group)
        self.make_node(f"vfio/devices/vfio{group}", 1000 + group)
        (folder / "driver").unlink()
        self._host.link(f"{PCI}/{address}/driver", f"sys/bus/pci/drivers/{driver}")

    def _pipe(self, path):
        os.mkfifo(path)
        return os.open(path, os.O_RDWR)

    def _serve(self):
        while True:
            for pipe in select.select(self._pipes, [], [])[0]:
                for word in os.read(pipe, 4096).decode().split():
                    if word == "stop":
                        return
                    if pipe == self._pipes[0]:
                        self.set_count(int(word))
                    else:
                        self._probe(word)
