"""The ranks that share a model: what each axis of their mesh does, and how a weight lies on it."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hotpass._distributed import votes
from hotpass._distributed.collectives import Group

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Where one parameter is. Its "unsharded" form is what forward uses on this rank: all of it,
    or the part that tensor or expert parallelism leaves here."""

    unsharded: tuple[Placement, ...]
    sharded: tuple[Placement, ...]
    unreduced: tuple[Placement, ...]  # of a gradient of the unsharded form
    dim: int  # along which the unsharded form is cut into shards
    shards: Group  # the ranks that hold those
    replicas: Group  # the ranks with other data that hold the same shard as this one


class Mesh:
    def __init__(
        self,
        device: torch.device,
        given: DeviceMesh | None,
        parameters: Iterable[torch.Tensor],
        expert_axis: str | None,
    ) -> None:
        """Every rank of the mesh must make it at the same time."""
        world: Any = dist.group.WORLD
        parallel = list({p.device_mesh: None for p in parameters if isinstance(p, DTensor)})
        self.device = device
        self.device_mesh = _joined(given or DeviceMesh.from_group(world, device.type), parallel)
        names = self.device_mesh.mesh_dim_names or ()
        _check(self.device_mesh, device, expert_axis)
        every = tuple(range(self.device_mesh.ndim))
        used = {name for mesh in parallel for name in mesh.mesh_dim_names or ()}
        self.tensor_axes = tuple(axis for axis, name in enumerate(names) if name in used)
        self.expert_axes: Axes = () if expert_axis is None else (names.index(expert_axis),)
        self.data_axes = _without(every, self.tensor_axes)
        free = _without(self.data_axes, self.expert_axes)
        if len(free) > 2 or not self.data_axes or set(self.tensor_axes) & set(self.expert_axes):
            raise ValueError(
                "Besides its axes for tensor and expert parallelism, mesh must have an axis to "
                f"shard over, with at most one to replicate over before it. It is {given}."
            )
        self.shard_axes = free[-1:]

        is_fake = dist.get_backend() == "fake"
        self._timeout: timedelta = (
            dist.default_pg_timeout if is_fake else world._get_backend(device).options._timeout
        )
        self._groups: dict[Axes, Group] = {(): Group(None, device)}
        self.everyone = self.group(every)
        self.vote = votes.connect(self.everyone, self._timeout)

    def group(self, axes: Axes) -> Group:
        """The ranks that differ from this one along `axes`. Its first use is a collective."""
        if axes not in self._groups:
            ranks = self.device_mesh.mesh
            order = (*_without(range(ranks.ndim), axes), *axes)
            rows = ranks.permute(order).reshape(-1, self._size(axes)).tolist()
            if ranks.numel() == dist.get_world_size():
                made, _ = dist.new_subgroups_by_enumeration(rows, timeout=self._timeout)
            else:
                (own,) = (row for row in rows if dist.get_rank() in row)
                made = dist.new_group(own, self._timeout, use_local_synchronization=True)
            self._groups[axes] = Group(made, self.device)
        return self._groups[axes]

    def any_peer(self, flag: bool) -> bool:
        """Whether `flag` is set on any rank of this tensor-parallel or expert-parallel group."""
        others = _without(self.data_axes, self.expert_axes)
        coordinate: Any = self.device_mesh.get_coordinate()
        own = 0
        for axis in others:
            own = own * self.device_mesh.size(axis) + coordinate[axis]
        return bool(self.vote([flag and k == own for k in range(self._size(others))])[own])

    def layout(self, name: str, value: torch.Tensor, *, is_expert: bool) -> Layout:
        unsharded: list[Placement] = [Replicate()] * self.device_mesh.ndim
        if isinstance(value, DTensor):
            names: Any = self.device_mesh.mesh_dim_names
            own: Any = value.device_mesh.mesh_dim_names
            for axis_name, placement in zip(own, value.placements, strict=True):
                if type(placement) not in (Shard, Replicate) or is_expert:
                    raise TypeError(f"hotpass.shard cannot shard {name}, which is {placement!r}")
                unsharded[names.index(axis_name)] = placement
        data = self.data_axes
        if is_expert:
            unsharded[self.expert_axes[0]], data = Shard(0), _without(data, self.expert_axes)
        taken = {placement.dim for placement in unsharded if isinstance(placement, Shard)}
        dim, axes = self._cut(value.shape, taken, data)
        return Layout(
            unsharded=tuple(unsharded),
            sharded=tuple(Shard(dim) if k in axes else p for k, p in enumerate(unsharded)),
            unreduced=tuple(Partial("avg") if k in data else p for k, p in enumerate(unsharded)),
            dim=dim,
            shards=self.group(axes),
            replicas=self.group(_without(data, axes)),
        )

    def _cut(self, shape: Sequence[int], taken: set[int], data: Axes) -> tuple[int, Axes]:
        """The dimension to shard, and the axes to shard it over.

        No dimension is cut twice, so that a plain `Shard` describes it. Only a cut of dimension 0
        over one axis may be uneven. What cannot be cut, such as a scalar, is replicated.
        """
        widest = tuple(axis for axis in data if axis in (*self.shard_axes, *self.expert_axes))
        for axes, dim in itertools.product((widest, self.shard_axes), range(len(shape))):
            may_be_uneven = dim == 0 and len(axes) == 1
            if dim not in taken and (may_be_uneven or shape[dim] % self._size(axes) == 0):
                return dim, axes
        return 0, ()

    def _size(self, axes: Axes) -> int:
        return math.prod(self.device_mesh.size(axis) for axis in axes)

    def expect_same(self, facts: Mapping[str, str]) -> None:
        """Raises on every rank unless all have the same facts in the same order."""
        first, *others = self.everyone.all_gather_object(dict(facts))
        for rank, other in enumerate(others, 1):
            if difference := _difference(first, other, rank):
                raise ValueError(
                    f"hotpass.shard needs the same model on every rank, but {difference}"
                )


def local_part(
    tensor: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
) -> torch.Tensor:
    """The view of `tensor` that this rank holds under `placements`."""
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            length = tensor.size(placement.dim)
            chunk = math.ceil(length / mesh.size(axis))
            start = min(chunk * mesh.get_local_rank(axis), length)
            tensor = tensor.narrow(placement.dim, start, min(chunk, length - start))
    return tensor


def _joined(mesh: DeviceMesh, parallel: Sequence[DeviceMesh]) -> DeviceMesh:
    """`mesh` with the axes of tensor parallelism, if it does not have them yet."""
    for other in parallel:
        if not mesh.mesh_dim_names or not other.mesh_dim_names:
            raise ValueError("To combine with tensor parallelism, mesh needs mesh_dim_names")
        if not set(other.mesh_dim_names) <= set(mesh.mesh_dim_names):
            mesh = DeviceMesh._concatenate([mesh, other])
    return mesh


def _check(mesh: DeviceMesh, device: torch.device, expert_axis: str | None) -> None:
    if mesh.device_type != device.type:
        raise ValueError(f"mesh is on {mesh.device_type}, and the model on {device.type}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in mesh")
    if expert_axis is not None and expert_axis not in (mesh.mesh_dim_names or ()):
        raise ValueError(f"expert_axis must be one of {mesh.mesh_dim_names}, not {expert_axis!r}")
    if any((mesh.mesh.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
        raise ValueError("the ranks of mesh must rise along each axis, as init_device_mesh's do")


def _without(axes: Iterable[int], others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def _difference(first: Mapping[str, str], other: Mapping[str, str], rank: int) -> str | None:
    for subject in itertools.chain(first, other):
        ours, theirs = first.get(subject, "missing"), other.get(subject, "missing")
        if ours != theirs:
            return f"{subject} is {ours} on rank 0 and {theirs} on rank {rank}"
    for ours, theirs in zip(first, other, strict=True):
        if ours != theirs:
            return f"rank 0 has {ours} where rank {rank} has {theirs}"
    return None
