"""Make a pod's volumes writable for the job without changing the permissions of the user's files."""

from grpojob_api.spec.pod import deep_merge
from grpojob_operator.kube.job import Job, KubeObject

DEFAULT_USER_ID = 1000
_PROJECTED_VOLUME_TYPES = ("configMap", "secret", "downwardAPI", "projected")
# For these types the kubelet applies fsGroup only within the pod's own storage, or not at all.
_FS_GROUP_SAFE_TYPES = {*_PROJECTED_VOLUME_TYPES, "emptyDir", "ephemeral", "image", "hostPath", "nfs"}
_INHERITED_CONTAINER_FIELDS = ("image", "resources", "securityContext")
_PERMISSION_ERRORS = ("Permission denied", "PermissionError", "Read-only file system")


def merge_duplicate_claims(pod_spec: KubeObject) -> None:
    """Keep one volume for each claim, because the kubelet never starts a pod that lists a claim twice.

    The remaining volume is writable if any duplicate was. Mounts of a read-only duplicate stay read-only.
    """
    volumes: list[KubeObject] = []
    volumes_by_claim: dict[str, KubeObject] = {}
    for volume in pod_spec["volumes"]:
        source = volume.get("persistentVolumeClaim")
        if not isinstance(source, dict):
            volumes.append(volume)
            continue
        kept_volume = volumes_by_claim.setdefault(str(source.get("claimName")), volume)
        if kept_volume is volume:
            volumes.append(volume)
        for mount in pod_spec["containers"][0]["volumeMounts"]:
            if mount.get("name") == volume.get("name"):
                mount["name"] = kept_volume.get("name")
                if source.get("readOnly"):
                    mount["readOnly"] = True
        if not source.get("readOnly"):
            kept_volume["persistentVolumeClaim"].pop("readOnly", None)
    pod_spec["volumes"] = volumes


def set_volume_ownership(pod_spec: KubeObject, job: Job) -> None:
    """Default `fsGroup`, unless the kubelet would then change the group and mode of every file on a user's volume."""
    context = pod_spec["securityContext"]
    if "fsGroup" in context:
        return
    if not any(_is_writable_user_volume(volume, job) for volume in pod_spec["volumes"]):
        context["fsGroup"] = DEFAULT_USER_ID
        return
    context["supplementalGroups"] = deep_merge([DEFAULT_USER_ID], context.get("supplementalGroups", []))
    for volume in pod_spec["volumes"]:
        for volume_type in _PROJECTED_VOLUME_TYPES:
            _add_read_permission(volume.get(volume_type))


def add_directory_init_container(pod_spec: KubeObject, job: Job) -> None:
    """Add an init container that creates the subPaths of user volumes as the job's user; the kubelet would use root.

    The init container ignores failures, because the head reports an unwritable directory with its owner and mode.
    """
    container = pod_spec["containers"][0]
    volume_names = [volume.get("name") for volume in pod_spec["volumes"] if _is_writable_user_volume(volume, job)]
    mounts = [
        mount
        for mount in container["volumeMounts"]
        if mount.get("name") in volume_names and mount.get("subPath") and not mount.get("readOnly")
    ]
    if not mounts:
        return
    volume_roots = {mount["name"]: f"/volumes/{mount['name']}" for mount in mounts}
    # `$` is escaped, because Kubernetes expands `$(NAME)` in a command.
    paths = [f"{volume_roots[mount['name']]}/{mount['subPath']}".replace("$", "$$") for mount in mounts]
    init_container = {
        "name": "create-directories",
        "command": ["sh", "-c", 'mkdir -p "$@" || true', "sh", *paths],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in volume_roots.items()],
    }
    pod_spec["initContainers"] = [init_container | {key: container[key] for key in _INHERITED_CONTAINER_FIELDS}]


def append_permission_remedy(job: Job, message: str) -> str:
    """Return `message`, followed by the remedy if it reports a volume that the job's user cannot write to."""
    if not any(error in message for error in _PERMISSION_ERRORS):
        return message
    user_id = job.spec.pod.pod_security_context.get("runAsUser", DEFAULT_USER_ID)
    output_directory = f"{job.output_sub_path}/ on the claim {job.claim_name}"
    return (
        f"{message}. The operator does not change the permissions of your volumes (/output is {output_directory})."
        f" Make the directory writable for uid {user_id}, or set runAsUser or supplementalGroups in"
        " spec.pod.podSecurityContext; if no volume has other users' files, set fsGroup there"
    )


def _is_writable_user_volume(volume: KubeObject, job: Job) -> bool:
    """Return whether `fsGroup` would modify `volume`, and the operator did not create it."""
    for volume_type, source in volume.items():
        if volume_type not in _FS_GROUP_SAFE_TYPES and isinstance(source, dict):
            is_created_claim = not job.spec.storage.claim_name and source.get("claimName") == job.claim_name
            return not (is_created_claim or source.get("readOnly"))
    return False


def _add_read_permission(source: object) -> None:
    """Add group and other read permission to each file mode in a volume source, recursively.

    Without `fsGroup`, projected files belong to root, so the job could not read a file with a mode such as 0400.
    """
    if isinstance(source, list):
        for item in source:
            _add_read_permission(item)
    elif isinstance(source, dict):
        for key, value in source.items():
            if key in ("mode", "defaultMode") and isinstance(value, int):
                source[key] = value | 0o044
            _add_read_permission(value)
