"""Volumes with a real size limit. The test cluster has no CSI driver, so tests resize the file system themselves."""

import uuid
from dataclasses import dataclass

from tests.e2e.cluster import Cluster
from tests.e2e.sandbox.layout import NODE_NAME


@dataclass(frozen=True)
class Volume:
    cluster: Cluster
    storage_class: str

    @property
    def path(self):
        return f"/run/volumes/{self.storage_class}"

    def run_shell(self, script):
        """Run `script` as root in the volume's directory, and return its output."""
        return self.cluster.run_command(
            *self.cluster.get_node_prefix(), "sh", "-c", f"cd {self.path} && {script}"
        ).stdout

    def create_claim(self, name, size):
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.storage_class,
            "resources": {"requests": {"storage": size}},
        }
        self.cluster.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        )

    def resize_file_system(self, size):
        self.mount_file_system(size, "--options=remount")

    def mount_file_system(self, size, *options):
        """Mount a tmpfs. It uses memory only for its content, so `size` can exceed the host's memory."""
        arguments = ["--mkdir", "--types=tmpfs", *options, f"--options=size={size.removesuffix('i')}", "tmpfs"]
        self.cluster.run_command(*self.cluster.get_node_prefix(), "mount", *arguments, self.path)


def create_volume(cluster, size, *, expandable, volume_type="hostPath"):
    """Create a storage class with one volume of `size`. A `local` one honors fsGroup, and only root can write to it."""
    volume = Volume(cluster, f"tmpfs-{uuid.uuid4().hex[:6]}")
    volume.mount_file_system(size, "--options=mode=" + ("0755" if volume_type == "local" else "1777"))
    test_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_NAME]}]}
    metadata = {"name": volume.storage_class}
    cluster.apply(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": metadata,
            "provisioner": "kubernetes.io/no-provisioner",
            "allowVolumeExpansion": expandable,
        }
    )
    spec = {
        "storageClassName": volume.storage_class,
        "capacity": {"storage": size},
        "accessModes": ["ReadWriteOnce"],
        volume_type: {"path": volume.path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [test_node]}},
    }
    cluster.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})
    return volume


def get_requested_size(cluster, job_name):
    claim = cluster.get("pvc", cluster.get_status(job_name)["claimName"])
    return claim["spec"]["resources"]["requests"]["storage"]
