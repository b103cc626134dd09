"""Every operation of the HTTP API. A test fails if the router has one that is not here, or asks another role."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from inferbus.jobs.records import Job
from inferbus.system.logs import LogSettings
from inferbus_gateway.access.identity import Role
from inferbus_gateway.fleet.rollouts import Command
from inferbus_gateway.http import codec, control, jobs
from inferbus_gateway.http.openapi import answers

READ, INFER, DEPLOY, ADMIN = Role

Object = dict[str, Any]
YES_OR_NO, EVENTS = "yes or no", "events"  # answers that are not JSON


class Operation(NamedTuple):
    name: str
    route: str  # the method and the path. What is in square brackets may be left out
    role: Role | None
    summary: str
    gives: object = None
    takes: object = None
    query: Mapping[str, str] = {}


_MODEL = "/v2/models/{model}[/versions/{version}]"
_REPOSITORY = "/v2/repository/models/{model}"
_TRACE = "/v2[/models/{model}[/versions/{version}]]/trace/setting"


def _regions(kind: str, registration: type) -> list[Operation]:
    root, title = f"/v2/{kind}sharedmemory", kind.title()
    return [
        Operation(
            f"list{title}Regions", f"GET {root}[/region/{{region}}]/status", INFER, "List regions", list[answers.Region]
        ),
        Operation(
            f"register{title}", f"POST {root}/region/{{region}}/register", ADMIN, "Add a region", None, registration
        ),
        Operation(f"unregister{title}", f"POST {root}[/region/{{region}}]/unregister", ADMIN, "Remove regions"),
    ]


OPERATIONS = {
    "Inference": [
        Operation("infer", f"POST {_MODEL}/infer", INFER, "Run a model", codec.InferResponse, codec.InferRequest),
        Operation(
            "generate",
            f"POST {_MODEL}/generate",
            INFER,
            "Run a model on flat JSON: keys that name inputs are inputs, and the others parameters",
            Object,
            Object,
        ),
        Operation(
            "generateStream", f"POST {_MODEL}/generate_stream", INFER, "Generate, an event a response", EVENTS, Object
        ),
    ],
    "Health": [
        Operation("isLive", "GET /v2/health/live", None, "Whether the gateway runs", YES_OR_NO),
        Operation("isReady", "GET /v2/health/ready", None, "Whether the server can answer", YES_OR_NO),
        Operation("isModelReady", f"GET {_MODEL}/ready", READ, "Whether a model can answer", YES_OR_NO),
    ],
    "Metadata": [
        Operation("serverMetadata", "GET /v2", READ, "The server's version and extensions", answers.ServerMetadata),
        Operation("modelMetadata", f"GET {_MODEL}", READ, "A model's inputs and outputs", answers.ModelMetadata),
        Operation("modelConfig", f"GET {_MODEL}/config", READ, "A model's config, with Triton's fields", Object),
    ],
    "Monitoring": [
        Operation("statistics", "GET /v2/models/stats", READ, "Every model's counters", answers.Statistics),
        Operation("modelStatistics", f"GET {_MODEL}/stats", READ, "A model's counters", answers.Statistics),
        Operation("fleet", "GET /v2/fleet", READ, "Workers, models, queues and problems", answers.Fleet),
        Operation("activity", "GET /v2/activity", READ, "The last minute, with findings", answers.FleetActivity),
        Operation("drift", "GET /v2/drift", READ, "How far watched models have drifted", list[answers.Drift]),
        Operation("resetBaseline", f"POST {_REPOSITORY}/baseline", DEPLOY, "Learn a new baseline", list[answers.Drift]),
    ],
    "Repository": [
        Operation(
            "index", "POST /v2/repository/index", READ, "List models", list[answers.IndexEntry], control.IndexRequest
        ),
        Operation("load", f"POST {_REPOSITORY}/load", DEPLOY, "Load or reload a model", None, control.LoadRequest),
        Operation("unload", f"POST {_REPOSITORY}/unload", DEPLOY, "Unload a model", None, control.UnloadRequest),
        Operation("listRollouts", "GET /v2/rollouts", READ, "List rollouts", list[answers.Rollout]),
        Operation(
            "rollOut",
            f"POST {_REPOSITORY}/rollout",
            DEPLOY,
            "Start, change or end a rollout",
            list[answers.Rollout],
            Command,
        ),
    ],
    "Jobs": [
        Operation("submitJob", f"POST {_MODEL}/jobs", INFER, "Submit a job", Job, jobs.NewJob),
        Operation(
            "listJobs", "GET /v2/jobs", INFER, "List jobs", answers.Jobs, query={"after": "From the page before"}
        ),
        Operation("jobStatus", "GET /v2/jobs/{job}", INFER, "A job's progress", Job),
        Operation("addRows", "POST /v2/jobs/{job}/rows", INFER, "Add rows to an open job", Job, jobs.MoreRows),
        Operation(
            "jobResults",
            "GET /v2/jobs/{job}/results",
            INFER,
            "A page of a job's results, in order",
            answers.Results,
            query={"start": "The first row to give, from 0"},
        ),
        Operation("cancelJob", "POST /v2/jobs/{job}/cancel", INFER, "Cancel a job", Job),
    ],
    "Settings": [
        Operation("logSettings", "GET /v2/logging", ADMIN, "The log settings", LogSettings),
        Operation("changeLogSettings", "POST /v2/logging", ADMIN, "Change log settings", LogSettings, LogSettings),
        Operation("traceSettings", f"GET {_TRACE}", ADMIN, "The trace settings", Object),
        Operation("changeTraceSettings", f"POST {_TRACE}", ADMIN, "Change trace settings; null clears", Object, Object),
    ],
    "Shared memory": [*_regions("system", control.SystemRegion), *_regions("cuda", control.CudaRegion)],
}
