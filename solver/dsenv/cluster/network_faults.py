"""After a job has failed, test its nodes in pairs, and name the node, the cause and the cure."""

from __future__ import annotations

import random
from collections.abc import Iterator

from dsenv.cluster.job import Job, NodeFinding, all_at_once
from dsenv.cluster.pairs import Pair, group_by_pairs
from dsenv.model.finding import Finding
from dsenv.proof.checks.links import CLOSED, OPEN, STALLS

Target = tuple[str, int]  # an address and a port
Calls = dict[Target, str]  # what became of each. The first is the one that the job needs.
_NCCL_CURES = ("NCCL_IB_DISABLE=1", "NCCL_NET_GDR_LEVEL=0", "NCCL_NET_PLUGIN=none")


def network_faults(job: Job) -> list[NodeFinding]:
    """The quick tests come first: the way to the master, then sockets, and only then torch."""
    of_ipv4 = () if any(facts.needs_ipv6 for facts in job.facts.values()) else (_of_master, _of_sockets)
    for test in (*of_ipv4, _of_collectives):
        if found := list(test(job)):
            return found
    return []


def _any_port() -> int:
    """Return a port like those on which NCCL and gloo listen, and yet one that the kernel does not hand out."""
    return random.randrange(61000, 65000)


def _call(job: Job, node: str, ports: list[int], visitors: int, peer: str, targets: list[Target]) -> Calls:
    options = {"name": node, "ports": ports, "visitors": visitors, "peer": peer, "targets": targets}
    answer = job.ask(node, "reach", {}, **options, seconds=job.patience / 3)
    return dict(zip(targets, answer.get("states", [CLOSED] * len(targets)), strict=True))


def _other_addresses(job: Job, node: str, tried: str) -> list[str]:
    return [other for other in job.facts[node].interfaces.values() if other != tried and not other.startswith("127.")]


def _of_master(job: Job) -> Iterator[NodeFinding]:
    head, *others = job.facts
    spare = _any_port()
    targets = [(job.master, job.port), (job.master, spare)]
    targets += [(address, job.port) for address in _other_addresses(job, head, job.master)]

    def take_part(node: str) -> Calls:
        if node == head:
            return _call(job, node, [job.port, spare], len(others), "", [])
        return _call(job, node, [], 0, head, targets)

    calls = dict(zip(job.facts, all_at_once(take_part, job.facts), strict=True))
    cut_off = [node for node in others if calls[node][targets[0]] == CLOSED]
    if not cut_off:
        return
    works = [target for target in targets if all(calls[node][target] == OPEN for node in cut_off)]
    is_of_head = cut_off == others
    who = "No other node reaches it" if is_of_head else f"It cannot reach the master, {head},"
    message = f"{who} at {job.master}, port {job.port}."
    if targets[1] in works:
        code, message = "port-blocked", f"{message} That port is blocked, and others are open."
        fix = f"Open the port, or use --master_port={spare}. For dsenv, set MASTER_PORT={spare}."
    elif works:
        code, message = "master-unreachable", f"{message} The master has another address that works."
        fix = f"Use --master_addr={works[0][0]}. For dsenv, set MASTER_ADDR={works[0][0]}."
    else:
        code, fix = (
            "node-unreachable",
            "Look at the firewall, the routes and /etc/hosts. A job needs all TCP ports between its nodes.",
        )
    yield NodeFinding((head,) if is_of_head else tuple(cut_off), Finding(code, "error", message, "", fix))


def _of_sockets(job: Job) -> Iterator[NodeFinding]:
    calls: dict[Pair, Calls] = {}  # by caller and called

    def test(pairs: list[Pair]) -> list[bool]:
        port = _any_port()

        def call(pair: Pair) -> None:
            node, peer = pair
            given = job.facts[peer].address_for(job.backend)
            addresses = [given, *_other_addresses(job, peer, given)]
            calls[pair] = _call(job, node, [port], 1, peer, [(address, port) for address in addresses])

        all_at_once(call, [*pairs, *(pair[::-1] for pair in pairs)])
        return [_state(calls[pair]) == _state(calls[pair[::-1]]) == OPEN for pair in pairs]

    for node, pair in group_by_pairs(list(job.facts), test).outsiders.items():
        caller, called = next(way for way in (pair, pair[::-1]) if _state(calls[way]) != OPEN)
        yield NodeFinding((node,), _of_link(job, caller, called, calls[caller, called]))


def _state(calls: Calls) -> str:
    return next(iter(calls.values()))


def _of_link(job: Job, caller: str, called: str, calls: Calls) -> Finding:
    (address, port), facts = next(iter(calls)), job.facts[called]
    evidence = f"from {caller} to {called} at {address}, port {port}"
    if _state(calls) == STALLS:
        message = "Its connections open, and then large packets get lost."
        return Finding(
            "packets-lost", "error", message, evidence, "Give its interface and its switch port the others' MTU."
        )
    for (other, _), state in calls.items():
        if state == OPEN:
            interface = facts.interface_of(other)
            message = f"{job.backend} gives out an address that others cannot reach. That of {interface} works."
            fix = f"Set NCCL_SOCKET_IFNAME={interface} and GLOO_SOCKET_IFNAME={interface}."
            return Finding("interface-wrong", "error", message, evidence, fix)
    message = "Connections on the ports that NCCL and gloo pick at random do not get through."
    return Finding("port-blocked", "error", message, evidence, "Open all TCP ports above 1023 between the nodes.")


def _of_collectives(job: Job) -> Iterator[NodeFinding]:
    errors: dict[Pair, str] = {}

    def test(pairs: list[Pair]) -> list[bool]:
        errors.update(zip(pairs, all_at_once(lambda pair: exchange(job, pair, {}), pairs), strict=True))
        return [not errors[pair] for pair in pairs]

    cures: dict[str, str] = {}  # by error
    for node, pair in group_by_pairs(list(job.facts), test).outsiders.items():
        error = errors[pair]
        cures[error] = cures.get(error) or _cure(job, pair)
        message = f"Its sockets work, and {job.backend}'s collectives with it do not."
        yield NodeFinding(
            (node,), Finding("collectives-fail", "error", message, f"{' with '.join(pair)}: {error}", cures[error])
        )


def _cure(job: Job, pair: Pair) -> str:
    cures = _NCCL_CURES if job.backend == "nccl" else ()
    for setting in cures:
        name, _, value = setting.partition("=")
        if not exchange(job, pair, {name: value}):
            return f"They work with {setting}. Have the node's InfiniBand checked."
    return "Leave the node out, and have it checked. No usual setting cures it."


def exchange(job: Job, pair: Pair, settings: dict[str, str]) -> str:
    """Run one rank on each of two nodes. Return the error, or "" if there is none."""
    first = job.facts[pair[0]]
    meeting = {
        "MASTER_ADDR": pair[0] if first.needs_ipv6 else first.address_for(job.backend),
        "MASTER_PORT": str(_any_port()),
    }

    def run(rank: int) -> str:
        variables = {**meeting, **settings, "RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
        if job.backend == "nccl":
            variables["CUDA_VISIBLE_DEVICES"] = job.facts[pair[rank]].gpus["gpus"][0]["id"]
        answer = job.ask(pair[rank], "rank", variables, gpu=job.backend == "nccl", seconds=job.patience / 2)
        return "" if answer.get("stage") == "passed" else str(answer.get("error", "it crashed"))

    return min(filter(None, all_at_once(run, (0, 1))), key=lambda error: "in vain" in error, default="")
