"""A model in SGLang's own model runner, with its weight updater and checker. It runs in SGLang's environment."""

from forking_server import hash_model_tensors, serve_loader
from sglang.benchmark import model_batch as sglang_startup
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  (imports the model classes before the fork)


class SglangLoader:
    def load_model(self, model_directory, _options):
        """Follow SGLang's own start-up without a scheduler, as far as the weights."""
        arguments = sglang_startup.ServerArgs(
            model_path=model_directory,
            device="cpu",
            dtype="float32",
            attention_backend="triton",  # never run; it is the one that every model family accepts
            sampling_backend="pytorch",
            grammar_backend="none",
            disable_overlap_schedule=True,
        )
        arguments.resolve_once()
        sglang_startup.publish(arguments, role="scheduler", ranks=sglang_startup.SpawnRanks(world_rank=0, gpu_id=0))
        port = sglang_startup.PortArgs.init_new(arguments).nccl_port
        config = sglang_startup.ModelConfig.from_server_args(arguments)
        sglang_startup.bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
        sglang_startup.bootstrap.init_layer_runtime(model_config=config)
        self._runner = sglang_startup.ModelRunner(config, 0.1, 0, port, arguments)
        self._updater = self._runner.weight_updater

    def init_weight_sync_group(self, group, rank_offset):
        self._group_name = group["name"]
        location = (group["address"], group["port"], rank_offset, group["world_size"])
        _check_result(self._updater.init_weights_update_group(*location, group["name"], group["backend"]))

    def begin_update(self):
        self._updater.begin_weight_update()

    def receive_weights(self, bucket):
        names, dtypes, shapes = zip(*bucket, strict=True)
        tensors = self._updater.receive_weights_from_distributed(
            names=names, dtypes=dtypes, shapes=shapes, group_name=self._group_name
        )
        _check_result(self._updater.load_weights_from_distributed(tensors))

    def finish_update(self):
        error = self._updater.end_weight_update(run_post_load=False)
        assert error is None, error

    def get_checksums(self):
        return self._runner.check_weights("checksum", role="target")["checksums"]

    def rejects_incomplete_updates(self):
        return False

    def hash_tensors(self):
        return hash_model_tensors(self._runner.model)


def _check_result(result):
    is_success, message = result
    assert is_success, message


if __name__ == "__main__":
    serve_loader(SglangLoader)
