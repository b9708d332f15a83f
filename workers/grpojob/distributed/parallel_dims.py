"""The layout of the trainer's ranks, one per device, on a DeviceMesh."""

from dataclasses import dataclass, field
from datetime import timedelta

from torch import Tensor, distributed
from torch.distributed import device_mesh

from grpojob.distributed.rendezvous import create_tcp_store


@dataclass(frozen=True)
class ParallelDims:
    """This process's coordinates among the trainer's ranks. The only mesh dimension is `dp`, data parallelism.

    Data partitioning and loss scaling use `dp_rank` and `dp_size`. `rank` and `world_size` identify processes.
    """

    rank: int = 0
    world_size: int = 1
    _meshes: dict[str, device_mesh.DeviceMesh] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def dp_rank(self) -> int:
        """The index of the data shard that this rank trains on."""
        return self.rank

    @property
    def dp_size(self) -> int:
        """The number of data shards. FSDP averages gradients over them."""
        return self.world_size

    def init_process_group(self, address: str, port: int, timeout_seconds: float, *, backend: str) -> None:
        """Initialize torch's default process group, with rank 0 listening on `address`. Every rank must call this.

        Weight sync uses a separate group.
        """
        timeout = timedelta(seconds=timeout_seconds)
        store = create_tcp_store(address, port, self.world_size, timeout, is_server=self.rank == 0)
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout
        )

    def get_mesh(self, device_type: str) -> device_mesh.DeviceMesh:
        """Return the mesh of all ranks. The first call for a `device_type` is collective."""
        if device_type not in self._meshes:
            self._meshes[device_type] = device_mesh.init_device_mesh(
                device_type, (self.dp_size,), mesh_dim_names=("dp",)
            )
        return self._meshes[device_type]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` in place over the data-parallel ranks, and return it."""
        if self.dp_size > 1:
            distributed.all_reduce(values, distributed.ReduceOp.SUM, self._get_dp_group(values))
        return values

    def all_reduce_max(self, values: Tensor) -> Tensor:
        """Replace `values` with its elementwise maximum over the data-parallel ranks, and return it."""
        if self.dp_size > 1:
            distributed.all_reduce(values, distributed.ReduceOp.MAX, self._get_dp_group(values))
        return values

    def _get_dp_group(self, values: Tensor) -> distributed.ProcessGroup:
        return self.get_mesh(values.device.type).get_group("dp")
