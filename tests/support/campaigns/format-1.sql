-- A campaign.db as format 1 wrote it. Every later release must open it.
PRAGMA application_id = 1262572099;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE attempts (
        setup INTEGER NOT NULL REFERENCES setups,
        number INTEGER NOT NULL,
        body TEXT NOT NULL,
        conclusion TEXT,
        PRIMARY KEY (setup, number)
    );
INSERT INTO "attempts" VALUES(1,0,'{"number":0,"agent":"baseline","line":null,"candidate":"66b55a66ef804acb","recipe":{},"parent":null,"hypothesis":"eager","evidence":{"failure":null,"screened":{"0":9.904000000000002e-6},"standing":{},"complete":true,"duels":[],"margin":0.02,"screen_seconds":0.008651750999888463,"device_seconds":0.008504700999765191,"compile_seconds":0.0},"verdict":{"outcome":"keep","status":"PASSED","reason":"fastest on 1 of 1 shapes","won":{"0":9.904000000000002e-6}}}',NULL);
INSERT INTO "attempts" VALUES(1,1,'{"number":1,"agent":"baseline","line":null,"candidate":"e0275b670e504a6f","recipe":{"torch_compile":{}},"parent":null,"hypothesis":"torch_compile","evidence":{"failure":null,"screened":{"0":0.00011862700000000004},"standing":{"0":9.904000000000002e-6},"complete":true,"duels":[{"shape":0,"incumbent":"66b55a66ef804acb","pairs":[[0.00011486200000000003,0.000018647999999999988],[0.00008863300000000003,0.000019188999999999982]],"incumbent_failure":null}],"margin":0.02,"screen_seconds":0.017836405000252853,"device_seconds":0.05914000100028716,"compile_seconds":0.0},"verdict":{"outcome":"revert","status":"PASSED","reason":"slower than the best on every shape screened","won":{}}}',NULL);
INSERT INTO "attempts" VALUES(1,2,'{"number":2,"agent":"library","line":0,"candidate":"75e6a5f56c09e823","recipe":{"addmm":{}},"parent":null,"hypothesis":"try: addmm","evidence":{"failure":null,"screened":{"0":0.000028732999999999997},"standing":{"0":0.000018918499999999985},"complete":false,"duels":[],"margin":0.02,"screen_seconds":0.017295017999913398,"device_seconds":0.017027817999860417,"compile_seconds":0.009139237999988836},"verdict":{"outcome":"revert","status":"PASSED","reason":"slower than the best on every shape screened","won":{}}}','{"attempt":2,"agent":"library","kind":"trap","label":"addmm","reflection":"slower than the best on every shape screened; 0.66x eager at n=16","recipe":{"addmm":{}},"speedups":{"0":0.6584241116486266}}');
INSERT INTO "attempts" VALUES(1,3,'{"number":3,"agent":"fusion","line":0,"candidate":"e08d1a1f2fe1a229","recipe":{"inductor":{}},"parent":null,"hypothesis":"try: inductor","evidence":{"failure":null,"screened":{"0":0.00009485100000000009},"standing":{"0":0.000018918499999999985},"complete":false,"duels":[],"margin":0.02,"screen_seconds":0.031306636999943294,"device_seconds":0.03064360799953647,"compile_seconds":0.25950915499970506},"verdict":{"outcome":"revert","status":"PASSED","reason":"slower than the best on every shape screened","won":{}}}','{"attempt":3,"agent":"fusion","kind":"trap","label":"inductor","reflection":"slower than the best on every shape screened; 0.20x eager at n=16","recipe":{"inductor":{}},"speedups":{"0":0.1994549345816066}}');
INSERT INTO "attempts" VALUES(1,4,'{"number":4,"agent":"layout","line":0,"candidate":"07ff04989396f2e6","recipe":{"in_place":{}},"parent":null,"hypothesis":"try: in_place","evidence":{"failure":null,"screened":{"0":0.000023906000000000005},"standing":{"0":0.000018918499999999985},"complete":true,"duels":[],"margin":0.02,"screen_seconds":0.023871620999670995,"device_seconds":0.02355816399995092,"compile_seconds":0.005424730000413547},"verdict":{"outcome":"revert","status":"PASSED","reason":"slower than the best on every shape screened","won":{}}}','{"attempt":4,"agent":"layout","kind":"trap","label":"in_place","reflection":"slower than the best on every shape screened; 0.79x eager at n=16","recipe":{"in_place":{}},"speedups":{"0":0.7913703672718139}}');
CREATE TABLE candidates (id TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "candidates" VALUES('66b55a66ef804acb','{"files": {"solution.py": "8d0b5f3835ee2da1c13bba01355ec64e"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('e0275b670e504a6f','{"files": {"solution.py": "82625b888c0ff050c256cff698b3fb8e", "reference_8d0b5f38.py": "8d0b5f3835ee2da1c13bba01355ec64e", "lib_c900a4a3/gpu/compiled_copy.py": "3cef3273e2ccef884a9d34d02647d8dd", "lib_c900a4a3/gpu/gate.py": "d61b21c26db825e4f3d512738b10ba2d"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('75e6a5f56c09e823','{"files": {"solution.py": "5db163a9d49157b03a4b5746bdfa54cb", "reference_8d0b5f38.py": "8d0b5f3835ee2da1c13bba01355ec64e", "lib_c900a4a3/gpu/gate.py": "d61b21c26db825e4f3d512738b10ba2d"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('e08d1a1f2fe1a229','{"files": {"solution.py": "9b9e2c6e56066310fd12bed0ac8cb6c8", "reference_8d0b5f38.py": "8d0b5f3835ee2da1c13bba01355ec64e", "lib_c900a4a3/gpu/gate.py": "d61b21c26db825e4f3d512738b10ba2d"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
INSERT INTO "candidates" VALUES('07ff04989396f2e6','{"files": {"solution.py": "68330e52636f61cbbe9eaa5c4c01a7aa", "reference_8d0b5f38.py": "8d0b5f3835ee2da1c13bba01355ec64e", "lib_c900a4a3/gpu/gate.py": "d61b21c26db825e4f3d512738b10ba2d"}, "entry": "solution.py", "function": "run", "destination_passing": false}');
CREATE TABLE events (setup INTEGER NOT NULL REFERENCES setups, body TEXT NOT NULL);
INSERT INTO "events" VALUES(1,'{"seconds":6.277507022999998,"agent":"campaign","kind":"note","text":"example on AMD EPYC, timed by wall clock; a gain must exceed 2.0%"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.291057454000111,"agent":"baseline","kind":"baseline","text":"compiling with torch.compile, apart from the budget"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.358086448999529,"agent":"baseline","kind":"baseline","text":"torch_compile runs at 0.19x eager"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.3700796359999,"agent":"tile-size","kind":"plateau","text":"search tile shapes, pipeline depth and tile order: none of its moves applies here"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.690979787999822,"agent":"library","kind":"plateau","text":"hand the work to the vendor''s tuned kernels: nothing left to try"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.69353958199963,"agent":"fusion","kind":"plateau","text":"fewer, larger kernels, with intermediates kept out of memory: nothing left to try"}');
INSERT INTO "events" VALUES(1,'{"seconds":6.771260592999624,"agent":"campaign","kind":"note","text":"stopped at the candidate limit; measuring the result beside the baselines"}');
CREATE TABLE files (hash TEXT PRIMARY KEY, text TEXT NOT NULL);
INSERT INTO "files" VALUES('8d0b5f3835ee2da1c13bba01355ec64e','import math

import torch
import torch.nn.functional as F

def run(x, weight):
    return (x @ weight.T + x).relu()');
INSERT INTO "files" VALUES('82625b888c0ff050c256cff698b3fb8e','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import reference_8d0b5f38 as reference
from lib_c900a4a3.gpu.compiled_copy import compiled_copy
from lib_c900a4a3.gpu.gate import signature


# n=16: torch_compile
plan_0 = compiled_copy(reference, dynamic=False)


PLANS = {
    ((''cpu'', torch.float32, (16, 32)), (''cpu'', torch.float32, (32, 32))): plan_0,
}


def run(x, weight):
    plan = PLANS.get(signature(x, weight), reference.run)
    return plan(x, weight)
');
INSERT INTO "files" VALUES('3cef3273e2ccef884a9d34d02647d8dd','"""`torch.compile` of a module''s function, for one shape."""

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
        return torch.compile(copy.run, **settings)

    return lambda *inputs: compiled()(*inputs)
');
INSERT INTO "files" VALUES('d61b21c26db825e4f3d512738b10ba2d','"""Shape gating: what a call looks like, never what its tensors hold."""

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
        elif (device := value.get_device()) == torch.cuda.current_device():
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
INSERT INTO "files" VALUES('5db163a9d49157b03a4b5746bdfa54cb','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import reference_8d0b5f38 as reference
from lib_c900a4a3.gpu.gate import signature


# n=16: addmm
def plan_0(x, weight):
    addmm = torch.addmm(x.reshape([16, 32]), x.reshape([16, 32]), weight.mT)
    relu = addmm.reshape([16, 32]).relu()
    return relu.contiguous()


PLANS = {
    ((''cpu'', torch.float32, (16, 32)), (''cpu'', torch.float32, (32, 32))): plan_0,
}


def run(x, weight):
    plan = PLANS.get(signature(x, weight), reference.run)
    return plan(x, weight)
');
INSERT INTO "files" VALUES('9b9e2c6e56066310fd12bed0ac8cb6c8','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import reference_8d0b5f38 as reference
from lib_c900a4a3.gpu.gate import signature


# n=16: inductor
@torch.compile(dynamic=False)
def plan_0(x, weight):
    matmul = x @ weight.mT
    add = matmul + x
    relu = add.relu()
    return relu.contiguous()


PLANS = {
    ((''cpu'', torch.float32, (16, 32)), (''cpu'', torch.float32, (32, 32))): plan_0,
}


def run(x, weight):
    plan = PLANS.get(signature(x, weight), reference.run)
    return plan(x, weight)
');
INSERT INTO "files" VALUES('68330e52636f61cbbe9eaa5c4c01a7aa','"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import sys
from pathlib import Path

import torch

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

import reference_8d0b5f38 as reference
from lib_c900a4a3.gpu.gate import signature


# n=16: in_place
def plan_0(x, weight):
    matmul = x @ weight.mT
    add = matmul.add_(x)
    relu = add.relu_()
    return relu.contiguous()


PLANS = {
    ((''cpu'', torch.float32, (16, 32)), (''cpu'', torch.float32, (32, 32))): plan_0,
}


def run(x, weight):
    plan = PLANS.get(signature(x, weight), reference.run)
    return plan(x, weight)
');
CREATE TABLE lines (setup INTEGER NOT NULL REFERENCES setups, body TEXT NOT NULL);
INSERT INTO "lines" VALUES(1,'{"agent":"fusion","number":0,"label":"fewer, larger kernels, with intermediates kept out of memory","role":"structural","base":{},"moves":["inductor"],"sources":[],"born":2}');
INSERT INTO "lines" VALUES(1,'{"agent":"library","number":0,"label":"hand the work to the vendor''s tuned kernels","role":"structural","base":{},"moves":["addmm"],"sources":[],"born":2}');
INSERT INTO "lines" VALUES(1,'{"agent":"tile-size","number":0,"label":"search tile shapes, pipeline depth and tile order","role":"structural","base":{},"moves":[],"sources":[],"born":2}');
INSERT INTO "lines" VALUES(1,'{"agent":"layout","number":0,"label":"memory order, buffer reuse and launch scheduling","role":"structural","base":{},"moves":["in_place","layout"],"sources":[],"born":2}');
CREATE TABLE settings (name TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "settings" VALUES('problem','{"name": "example", "description": "", "reference": "import math\n\nimport torch\nimport torch.nn.functional as F\n\ndef run(x, weight):\n    return (x @ weight.T + x).relu()", "outputs": {"out": "float32"}, "workloads": [{"id": "w0", "label": "n=16", "axes": {"n": 16}, "given_axes": ["n"], "inputs": [{"name": "x", "kind": "random", "shape": [16, 32], "dtype": "float32", "description": "", "value": null, "path": "", "key": "", "digest": ""}, {"name": "weight", "kind": "random", "shape": [32, 32], "dtype": "float32", "description": "", "value": null, "path": "", "key": "", "digest": ""}], "tolerance": {"atol": 0.01, "rtol": 0.01, "matched_ratio": 0.99, "error_cap": null, "allow_negative_inf": false}, "timed": true}], "generator": null, "checker": null, "updates": [], "op_type": ""}');
INSERT INTO "settings" VALUES('objective','"device"');
INSERT INTO "settings" VALUES('precision','"tolerance"');
INSERT INTO "settings" VALUES('seed','0');
INSERT INTO "settings" VALUES('setup','1');
CREATE TABLE setups (id INTEGER PRIMARY KEY, body TEXT NOT NULL, spending TEXT NOT NULL, result TEXT);
INSERT INTO "setups" VALUES(1,'{"device":"AMD EPYC","versions":{"torch":"2.13.0+cpu","threads":"2"},"clock":"wall clock","precision":"tolerance","shapes":[{"label":"n=16","workloads":[0],"floor":3.1721838378295786e-7}],"margin":0.02,"bytes_per_second":25824480606.410885,"flop_per_second":{"float32":141027211228.83344}}','{"seconds":6.914142047999576,"baseline_compile_seconds":12.551317466000455,"device_seconds":2.5451759899992794}','{"candidate":"66b55a66ef804acb","attempts":5,"stopped":"the candidate limit","shapes":[{"choice":"the reference","times":{"ours":0.000015262999999999986,"torch_compile":0.00008777100000000002,"eager":0.000015262999999999986},"wall_times":{"ours":0.000015262999999999986,"torch_compile":0.00008777100000000002,"eager":0.000015262999999999986}}],"is_reference":true,"precision":{"label":"full","multiple":1.0,"output":"output out","max_absolute_error":0.0,"max_relative_error":0.0},"sanitized":false,"notes":[]}');
COMMIT;
