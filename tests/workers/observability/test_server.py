import threading
import time
from urllib.request import Request, urlopen

from grpojob.observability.server import JobMonitor
from grpojob_api.spec.job import GRPOJob
from tests.utils import tiny_models
from tests.utils.processes import find_free_ports

PROMETHEUS_HEADERS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


def test_server_waits_for_a_final_scrape_only_if_prometheus_has_scraped_it():
    monitor = JobMonitor(GRPOJob.model_validate(tiny_models.build_manifest()))
    (port,) = find_free_ports(1)
    expositions = []

    def scrape_metrics(headers, delay_seconds=0.0):
        time.sleep(delay_seconds)
        expositions.append(urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=headers)).read().decode())

    with monitor.serve("127.0.0.1", port):
        scrape_metrics({})
    final_scrape = threading.Thread(target=scrape_metrics, args=[PROMETHEUS_HEADERS, 1.5])
    with monitor.serve("127.0.0.1", port):
        scrape_metrics(PROMETHEUS_HEADERS)
        time.sleep(0.1)
        final_scrape.start()
        monitor.metrics.set_gauge("step", value=7)
    final_scrape.join()
    assert 'grpojob_step{grpojob="tiny"} 7.0' in expositions[2]
