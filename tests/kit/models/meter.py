"""The puppet, which also puts each X into three metrics of its own, and into the verbose log."""

import puppet

import triton_python_backend_utils as pb_utils


class TritonPythonModel(puppet.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        labels, family = {"model": args["model_name"]}, pb_utils.MetricFamily
        self.total = family("x_sum_so_far", "", family.COUNTER).Metric(labels)
        self.latest = family("x_latest", "", family.GAUGE).Metric(labels)
        self.spread = family("x_spread", "", family.HISTOGRAM).Metric(labels, buckets=[1, 2.5])

    def execute(self, requests):
        for request in requests:
            x = request.inputs()[0].as_numpy().item()
            for update in (self.total.increment, self.latest.set, self.spread.observe):
                update(x)
            pb_utils.Logger.log_verbose(f"saw {x}")
        return super().execute(requests)
