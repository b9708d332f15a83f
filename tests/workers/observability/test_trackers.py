import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_matches_metrics_file_and_its_failure_does_not_stop_training(project, grpojob):
    project.write_manifest(logging={"tensorboard": True})
    grpojob("run")
    events = EventAccumulator(str(project.output_directory / "tensorboard")).Reload().Scalars("train/reward_mean")
    assert [(event.step, event.value) for event in events] == [
        (record["step"], pytest.approx(record["reward_mean"])) for record in project.read_records()
    ]
    (project.output_directory / "tensorboard").rename(project.directory / "moved")
    (project.output_directory / "tensorboard").touch()
    log = grpojob("run", "--set=trainer.steps=5").stdout
    assert "TensorBoard has failed" in log and "step 5/5" in log
