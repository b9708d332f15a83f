import re


def last_number(response: str, label: int, stop_reason: str) -> float:
    """Return 1 if the completion is not truncated and its last number equals `label`."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return float(stop_reason == "eos" and bool(numbers) and float(numbers[-1]) == label)
