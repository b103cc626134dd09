"""The puppet, but Y is a sequence's sum so far. It keeps one for each ID, or else for each place in a batch."""

import puppet


class TritonPythonModel(puppet.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        self.sums = {}

    def execute(self, requests):
        for place, request in enumerate(requests):
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            key = inputs["ID"].item() if "ID" in inputs else place
            if inputs["READY"].item():
                inputs["X"] += 0 if inputs["START"].item() else self.sums[key]
                self.sums[key] = inputs["X"].copy()
        return super().execute(requests)
