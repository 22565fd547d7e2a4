-- A campaign.db as format 2 wrote it. Every later release must open it.
PRAGMA application_id = 1262572099;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE attempts (
        setup INTEGER NOT NULL REFERENCES setups,
        number INTEGER NOT NULL,
        body TEXT NOT NULL,
        conclusion TEXT,
        PRIMARY KEY (setup, number)
    );
INSERT INTO "attempts" VALUES(1,0,'{"number":0,"agent":"baseline","line":null,"candidate":"43baaf1e24911897","recipe":{},"parent":null,"hypothesis":"eager","evidence":{"failure":null,"screened":{"0":0.008361534999999996},"standing":{},"complete":true,"duels":[],"margin":0.005,"screen_seconds":0.057506864999595564,"device_seconds":0.07776800200008438,"compile_seconds":0.0,"profile":{"0":[{"name":"aten.select.int","launches":1,"seconds":0.00014561300031346036,"blocks":0,"threads":0,"registers":0,"local_bytes":0,"shared_bytes":0},{"name":"aten.gt.Scalar","launches":1,"seconds":0.00009425699954590527,"blocks":0,"threads":0,"registers":0,"local_bytes":0,"shared_bytes":0},{"name":"aten.mul.Tensor","launches":1,"seconds":0.000045065000449540094,"blocks":0,"threads":0,"registers":0,"local_bytes":0,"shared_bytes":0},{"name":"aten._local_scalar_dense.default","launches":1,"seconds":0.000019226000404160004,"blocks":0,"threads":0,"registers":0,"local_bytes":0,"shared_bytes":0}]},"counters":{}},"verdict":{"outcome":"keep","status":"PASSED","reason":"fastest on 1 of 1 shapes","won":{"0":0.008361534999999996}}}',NULL);
INSERT INTO "attempts" VALUES(1,1,'{"number":1,"agent":"baseline","line":null,"candidate":"b6272476dd412b14","recipe":{"torch_compile":{}},"parent":null,"hypothesis":"torch_compile","evidence":{"failure":null,"screened":{"0":0.008805458},"standing":{"0":0.008361534999999996},"complete":true,"duels":[{"shape":0,"incumbent":"43baaf1e24911897","pairs":[[0.008776202000000004,0.008476080000000002],[0.008799427000000002,0.008431656999999999]],"incumbent_failure":null}],"margin":0.005,"screen_seconds":0.06057155399957992,"device_seconds":0.4539726379998683,"compile_seconds":0.0,"profile":{},"counters":{}},"verdict":{"outcome":"revert","status":"PASSED","reason":"slower than the best on every shape screened","won":{}}}',NULL);
INSERT INTO "attempts" VALUES(1,2,'{"number":2,"agent":"ann","line":0,"candidate":"5ead151ed24e8f52","recipe":{"source-38d02c3c6867":{}},"parent":null,"hypothesis":"sleep less","evidence":{"failure":null,"screened":{"0":0.0009204870000000004},"standing":{"0":0.0084538685},"complete":true,"duels":[{"shape":0,"incumbent":"43baaf1e24911897","pairs":[[0.0009698189999999998,0.008574814999999996],[0.0009395329999999997,0.008438709999999999],[0.0009430290000000004,0.008442105999999996],[0.0009660919999999996,0.008471932000000001]],"incumbent_failure":null}],"margin":0.005,"screen_seconds":0.14400846200078377,"device_seconds":0.6379448870011402,"compile_seconds":0.015139066998926864,"profile":{"0":[{"name":"aten.mul.Tensor","launches":1,"seconds":0.0001288820003537694,"blocks":0,"threads":0,"registers":0,"local_bytes":0,"shared_bytes":0}]},"counters":{}},"verdict":{"outcome":"keep","status":"PASSED","reason":"fastest on 1 of 1 shapes","won":{"0":0.0009545605}}}','{"attempt":2,"agent":"ann","kind":"win","label":"sleep less","reflection":"fastest on 1 of 1 shapes; 8.86x eager at n=8","recipe":{"source-38d02c3c6867":{}},"speedups":{"0":8.85629407460292}}');
CREATE TABLE candidates (id TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "candidates" VALUES('43baaf1e24911897','{"files": {"solution.py": "bd2ef4d7a5d4b2e4ca4388d4900e46c4"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('b6272476dd412b14','{"files": {"solution.py": "084cc893f0fff48c7ba4ed34e5a57698", "reference_bd2ef4d7.py": "bd2ef4d7a5d4b2e4ca4388d4900e46c4", "lib_53849569/gpu/compiled_copy.py": "7dc3680da28a8007b87b7b503414c726", "lib_53849569/gpu/gate.py": "8f0af1ab7f4289aff27a5890e5847da8"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('5ead151ed24e8f52','{"files": {"solution.py": "332c540026151d54a1372dbc8ecceeb1"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('9682d792fb68af5c','{"files": {"solution.py": "7fc6abd8f701ff4a0e61862509eab88b", "reference_bd2ef4d7.py": "bd2ef4d7a5d4b2e4ca4388d4900e46c4", "source_d3c0cb06.py": "332c540026151d54a1372dbc8ecceeb1", "lib_53849569/gpu/gate.py": "8f0af1ab7f4289aff27a5890e5847da8"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('eb65dde7a806aa2b','{"files": {"solution.py": "a15a8f754c4d308fd70ac875885cee0f"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
CREATE TABLE events (setup INTEGER NOT NULL REFERENCES setups, body TEXT NOT NULL);
INSERT INTO "events" VALUES(1,'{"seconds":7.006347865000862,"agent":"campaign","kind":"note","text":"example on AMD EPYC, timed by wall clock; a gain must exceed 0.5%"}');
INSERT INTO "events" VALUES(1,'{"seconds":7.008096265000859,"agent":"campaign","kind":"note","text":"the reference does not trace (GuardOnDataDependentSymNode: Could not guard on data-dependent expression Eq(u0, 1) (unhinted: Eq(u0, 1)).  (Size-like symbols: none)), so only moves on the whole of it apply"}');
INSERT INTO "events" VALUES(1,'{"seconds":7.092050019999988,"agent":"baseline","kind":"baseline","text":"compiling with torch.compile, apart from the budget"}');
INSERT INTO "events" VALUES(1,'{"seconds":7.555276288001551,"agent":"baseline","kind":"baseline","text":"torch_compile runs at 0.96x eager"}');
INSERT INTO "events" VALUES(1,'{"seconds":7.563131604000773,"agent":"campaign","kind":"note","text":"stopped at the candidate limit; measuring the result beside the baselines"}');
INSERT INTO "events" VALUES(1,'{"seconds":9.830691227000898,"agent":"campaign","kind":"note","text":"resuming after 0 candidates"}');
INSERT INTO "events" VALUES(1,'{"seconds":10.538392355000724,"agent":"ann","kind":"keep","text":"#2 sleep less: fastest on 1 of 1 shapes; best now 8.86x eager"}');
INSERT INTO "events" VALUES(1,'{"seconds":10.641910009001549,"agent":"campaign","kind":"note","text":"stopped at the end of the queue; measuring the result beside the baselines"}');
CREATE TABLE files (hash TEXT PRIMARY KEY, text TEXT NOT NULL);
INSERT INTO "files" VALUES('bd2ef4d7a5d4b2e4ca4388d4900e46c4','import math

import torch
import torch.nn.functional as F

import time
def run(x):
    time.sleep(20 * 4e-4)
    return x * 2 if x[0] > -99 else x
run = torch.compiler.disable(run)');
INSERT INTO "files" VALUES('084cc893f0fff48c7ba4ed34e5a57698','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import reference_bd2ef4d7 as reference
from lib_53849569.gpu.compiled_copy import compiled_copy
from lib_53849569.gpu.gate import signature


# n=8: torch_compile
plan_0 = compiled_copy(reference, dynamic=False)


PLANS = {
    ((''cpu'', torch.float32, (8,)),): plan_0,
}


def run(x):
    plan = PLANS.get(signature(x), reference.run)
    return plan(x)
');
INSERT INTO "files" VALUES('7dc3680da28a8007b87b7b503414c726','"""`torch.compile` of a module''s function, for one shape."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_numbers = itertools.count()


def compiled_copy(module: ModuleType, **settings: Any) -> Callable[..., Any]:
    """Compiles `module.run` from a private copy of the module, on the first call.

    Dynamo keeps at most eight variants of a code object and then runs eagerly, and it caches modules by
    name. A copy has its own code objects and its own name.
    """

    @functools.cache
    def compiled() -> Any:
        spec = importlib.util.spec_from_file_location(f"{module.__name__}_copy{next(_numbers)}", module.__file__)
        assert spec and spec.loader
        copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(copy)
        own_way = getattr(copy, "compiled_run", None)  # of a reference whose `run` is more than the computation
        return own_way(**settings) if own_way else torch.compile(copy.run, **settings)

    return lambda *inputs: compiled()(*inputs)
');
INSERT INTO "files" VALUES('8f0af1ab7f4289aff27a5890e5847da8','"""Shape gating: what a call looks like, never what its tensors hold."""

import functools
from collections.abc import Hashable
from typing import Any

import torch


@functools.cache
def _architecture(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def describe(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            return "needs a gradient"
        if not value.is_cuda:
            place = value.device.type
        elif (device := value.get_device()) == torch._C._cuda_getDevice():  # `current_device`, less its overhead
            place = _architecture(device)
        else:
            place = "another GPU"
        described = (place, value.dtype, tuple(value.shape))
        return described if value.is_contiguous() else (*described, value.stride())
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    if isinstance(value, dict):
        return tuple((key, describe(item)) for key, item in value.items())
    return repr(value)  # tells 1 from 1.0 from True


def signature(*inputs: Any) -> Hashable:
    return tuple(map(describe, inputs))
');
INSERT INTO "files" VALUES('332c540026151d54a1372dbc8ecceeb1','import time
def run(x):
    time.sleep(2 * 4e-4)
    return x * 2
');
INSERT INTO "files" VALUES('7fc6abd8f701ff4a0e61862509eab88b','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import source_d3c0cb06
import reference_bd2ef4d7 as reference
from lib_53849569.gpu.gate import signature


# n=8: source-38d02c3c6867
plan_0 = source_d3c0cb06.run


PLANS = {
    ((''cpu'', torch.float32, (8,)),): plan_0,
}


def run(x):
    plan = PLANS.get(signature(x), reference.run)
    return plan(x)
');
INSERT INTO "files" VALUES('a15a8f754c4d308fd70ac875885cee0f','import time
def run(x):
    time.sleep(1 * 4e-4)
    return x * 2
');
CREATE TABLE lines (setup INTEGER NOT NULL REFERENCES setups, body TEXT NOT NULL);
INSERT INTO "lines" VALUES(1,'{"agent":"ann","number":0,"label":"fewer, larger kernels, with intermediates kept out of memory","role":"structural","base":{},"moves":[],"playbook":"fusion","plan":"","sources":[],"born":2}');
CREATE TABLE settings (name TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "settings" VALUES('problem','{"name": "example", "description": "", "reference": "import math\n\nimport torch\nimport torch.nn.functional as F\n\nimport time\ndef run(x):\n    time.sleep(20 * 4e-4)\n    return x * 2 if x[0] > -99 else x\nrun = torch.compiler.disable(run)", "outputs": {"out": "float32"}, "workloads": [{"id": "w0", "label": "n=8", "axes": {"n": 8}, "given_axes": ["n"], "inputs": [{"name": "x", "kind": "random", "shape": [8], "dtype": "float32", "description": "", "value": null, "path": "", "key": "", "digest": "", "layout": null}], "tolerance": {"atol": 0.01, "rtol": 0.01, "matched_ratio": 0.99, "error_cap": null, "allow_negative_inf": false}, "timed": true}], "generator": null, "checker": null, "updates": [], "op_type": "", "origin": "folder"}');
INSERT INTO "settings" VALUES('objective','"device"');
INSERT INTO "settings" VALUES('precision','"tolerance"');
INSERT INTO "settings" VALUES('seed','0');
INSERT INTO "settings" VALUES('device','"cpu"');
INSERT INTO "settings" VALUES('retention','null');
INSERT INTO "settings" VALUES('setup','1');
INSERT INTO "settings" VALUES('outside 1','{"ann": {"agent": "ann", "number": 0, "label": "fewer, larger kernels, with intermediates kept out of memory", "role": "structural", "base": {}, "moves": [], "playbook": "fusion", "plan": "", "sources": [], "born": 0}}');
CREATE TABLE setups (id INTEGER PRIMARY KEY, body TEXT NOT NULL, spending TEXT NOT NULL, result TEXT);
INSERT INTO "setups" VALUES(1,'{"device":"AMD EPYC","versions":{"torch":"2.13.0+cpu","threads":"2"},"clock":"wall clock","precision":"tolerance","shapes":[{"label":"n=8","workloads":[0],"floor":3.1525096894947924e-9,"inputs":"x float32[8]","streaming":2.195e-6}],"margin":0.005,"bytes_per_second":20301285738.555927,"flop_per_second":{},"capability":0,"facts":"vector instructions: AVX2"}','{"seconds":12.268019933000687,"baseline_compile_seconds":16.023272349999388,"device_seconds":8.988960596998368}','{"candidate":"9682d792fb68af5c","attempts":3,"stopped":"the end of the queue","shapes":[{"choice":"#2 by ann","times":{"ours":0.0009638379999999997,"eager":0.008393875000000004,"torch_compile":0.008798443999999999},"wall_times":{"ours":0.0009638379999999997,"eager":0.008393875000000004,"torch_compile":0.008798443999999999}}],"is_reference":false,"precision":{"label":"full","multiple":1.0,"output":"output out","max_absolute_error":0.0,"max_relative_error":0.0},"sanitized":false,"notes":[]}');
CREATE TABLE sources (name TEXT PRIMARY KEY, candidate TEXT NOT NULL REFERENCES candidates);
INSERT INTO "sources" VALUES('source-38d02c3c6867','5ead151ed24e8f52');
CREATE TABLE submissions (number INTEGER PRIMARY KEY, body TEXT NOT NULL, receipt TEXT);
INSERT INTO "submissions" VALUES(1,'{"line":{"agent":"ann","number":0,"label":"fewer, larger kernels, with intermediates kept out of memory","role":"structural","base":{},"moves":[],"playbook":"fusion","plan":"","sources":[],"born":0},"setup":1,"candidate":"5ead151ed24e8f52","hypothesis":"sleep less","parent":null}','{"setup":1,"attempt":2,"is_duplicate":false}');
INSERT INTO "submissions" VALUES(2,'{"line":{"agent":"ann","number":0,"label":"fewer, larger kernels, with intermediates kept out of memory","role":"structural","base":{},"moves":[],"playbook":"fusion","plan":"","sources":[],"born":0},"setup":1,"candidate":"eb65dde7a806aa2b","hypothesis":"less still","parent":2}',NULL);
COMMIT;
