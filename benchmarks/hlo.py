"""What a compiled XLA program would launch, read from its text."""

import collections
import math
import re
from typing import NamedTuple

# These move no data and start no kernel.
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_HEADER = re.compile(r"^(?:ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r"%([\w.-]+) = (.*?[\])}]) ([a-z-]+)\(([^)]*)\)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_SWEEPS = re.compile(r'op_name="[^"]*sweeps\)*/while"')  # the loop's `jax.named_scope`
_FORMS = re.compile(r'op_name="[^"]*forms\)*/cond"')  # and that of a long sweep's branch


class Instruction(NamedTuple):
    name: str
    size: int  # of its result, in bytes
    opcode: str
    operands: list[str]
    text: str

    @staticmethod
    def parse(line):
        if not (found := _INSTRUCTION.search(line)):
            return None
        name, shape, opcode, operands = found.groups()
        arrays = _ARRAY.findall(shape)
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes))) for bits, axes in arrays
        )
        return Instruction(name, size, opcode, re.findall(r"%([\w.-]+)", operands), line)

    def callees(self, *keys):
        found = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|\S+)", self.text)
        return re.findall(r"%([\w.-]+)", " ".join(found))

    def branches(self):
        return self.callees("branch_computations", "true_computation", "false_computation")

    def trips(self):
        """Of a loop, if they are known before it starts."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.text)
        return int(known[1]) if known else None


class Cost(NamedTuple):
    launches: float = 0
    waits: float = 0  # for the host, to read a condition
    traffic: float = 0  # bytes read and written, as if nothing stayed in the cache

    def plus(self, other, times=1.0):
        return Cost(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class Program:
    def __init__(self, text):
        self._computations = collections.defaultdict(list)
        name = None
        for line in text.splitlines():
            if header := _HEADER.match(line):
                name = header[1]
            elif instruction := Instruction.parse(line):
                self._computations[name].append(instruction)
        self._sizes = {each.name: each.size for each in self._instructions()}

    def _instructions(self):
        return [each for computation in self._computations.values() for each in computation]

    def fusions(self):
        """The kernels that had to be compiled."""
        return sum(each.opcode == "fusion" for each in self._instructions())

    def sweeps(self):
        """The cost of one sweep in each form that the program has, with its share of the loop's test.

        A long sweep branches to its form, and only the passes within that branch are counted.
        """
        loops = [
            each for each in self._instructions() if each.opcode == "while" and _SWEEPS.search(each.text)
        ]
        costs = [Cost().plus(self._turn(loop), 1 / self._sweeps_a_turn(loop)) for loop in loops]
        for each in self._instructions():
            if each.opcode == "conditional" and _FORMS.search(each.text):
                costs += [self._cost(form).plus(Cost(waits=1)) for form in each.branches()]
        return costs

    def _sweeps_a_turn(self, loop):
        inner = [each for each in self._computations[loop.callees("body")[0]] if each.opcode == "while"]
        return next(
            (each.trips() for each in inner if re.search(r'inner_iterations\)*/while"', each.text)), 1
        )

    def _turn(self, loop):
        body = self._cost(*loop.callees("body"))
        return body if loop.trips() else body.plus(self._cost(*loop.callees("condition"))).plus(Cost(waits=1))

    def _cost(self, name):
        """Of one pass, through the dearest branches. A loop of unknown length counts once."""
        cost = Cost()
        for each in self._computations[name]:
            if each.opcode == "while":
                cost = cost.plus(self._turn(each), each.trips() or 1)
            elif each.opcode == "conditional":
                dearest = map(max, zip(*map(self._cost, each.branches()), strict=True))
                cost = cost.plus(Cost(*dearest)).plus(Cost(waits=1))
            elif each.opcode == "call":
                cost = cost.plus(self._cost(*each.callees("to_apply")))
            elif each.opcode not in _BOOKKEEPING and not each.opcode.endswith("-done"):
                cost = cost.plus(Cost(launches=1, traffic=self._traffic(each)))
        return cost

    def _traffic(self, launch):
        """An operand that is only sliced counts for its slices, and an update in place for what changes."""
        if not (callees := launch.callees("calls")):
            return launch.size + sum(self._sizes[name] for name in launch.operands)
        body = self._computations[callees[0]]
        if len(inner := [each for each in body if each.opcode != "parameter"]) == 1 and inner[0].callees(
            "calls"
        ):
            return self._traffic(inner[0])

        def read(parameter, user):
            if user.operands[0] != parameter.name:
                return parameter.size
            return {"dynamic-update-slice": 0, **dict.fromkeys(_PARTIAL_READS, user.size)}.get(
                user.opcode, parameter.size
            )

        reads = (
            min(each.size, sum(read(each, user) for user in body if each.name in user.operands))
            for each in body
            if each.opcode == "parameter"
        )
        root = body[-1]
        return sum(reads) + (
            self._sizes[root.operands[1]] if root.opcode == "dynamic-update-slice" else root.size
        )
