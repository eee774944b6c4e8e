import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adump import AdumpError, AdumpWarning
from adump.runtime import CountBatch, Executor, Extra, Graph, NodeError, Subscriber
from tests.support.graphs import Log, boom, double, plus, single


@st.composite
def random_graphs(draw):
    """Nodes as (name, sources, priority, fails), inserted in an order unrelated to the edges."""
    nodes = []
    for number in range(draw(st.integers(1, 14))):
        sources = draw(st.lists(st.integers(0, number - 1), max_size=3)) if number else []
        fails = draw(st.integers(0, 9)) == 9
        nodes.append((f"n{number}", [f"n{n}" for n in sources], draw(st.integers(-2, 2)), fails))
    return draw(st.permutations(nodes))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(random_graphs(), st.booleans())
def test_order_respects_edges_then_priorities_then_insertion(nodes, watched):
    graph, calls = Graph(), []

    def kernel(*values, name, fails):
        calls.append(name)
        return 1 / 0 if fails else 1 + sum(values)

    for name, sources, priority, fails in nodes:
        graph.add(name, kernel, sources, priority=priority, attrs={"name": name, "fails": fails})
    result = Executor(graph, subscribers=[Log()] * watched).run(check=False)

    order, values = [], {}
    while ready := [n for n in nodes if n[0] not in order and set(n[1]) <= set(values)]:
        name, sources, _, fails = min(ready, key=lambda node: node[2])
        order.append(name)
        if not fails:
            values[name] = 1 + sum(values[source] for source in sources)
    assert calls == result.order == order
    assert dict(result) == values
    assert set(result.failed) == set(order) - set(values)
    assert set(result.skipped) == {node[0] for node in nodes} - set(order)


def test_a_node_without_priority_warns_and_runs_last():
    graph = Graph()
    graph.add("unranked", list)
    graph.add("ranked", list, priority=2**63 - 2)
    with pytest.warns(AdumpWarning, match="node 'unranked' has no priority"):
        executor = Executor(graph)
    assert executor.run().order == ["ranked", "unranked"]


def test_after_orders_nodes_without_passing_a_value():
    graph = Graph()
    graph.add("second", lambda: 2, after="first", priority=0)
    graph.add("first", lambda: 1, priority=9)
    assert Executor(graph).run().order == ["first", "second"]


def test_a_failure_raises_once_the_independent_nodes_have_run():
    graph, log = single(boom), Log()
    graph.add("dependent", double, "y", priority=1)
    graph.add("free", double, "x", priority=2)
    with pytest.raises(NodeError, match="node 'y' failed: ValueError: boom; 1 did not") as caught:
        Executor(graph, subscribers=[log]).run({"x": 4})
    assert (caught.value.code, caught.value.result["free"]) == (507011, 8)
    with pytest.raises(KeyError, match="dependent was skipped"):
        caught.value.result["dependent"]
    assert isinstance(caught.value.__cause__, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert log.lines == ["start graph", "+y", "-y failed", "+free", "-free ok", "end ['y']"]


def test_an_interrupt_ends_the_run_but_subscribers_hear_the_end():
    def interrupted(x):
        raise KeyboardInterrupt

    graph, log = single(interrupted), Log()
    graph.add("free", double, "x", priority=2)
    with pytest.raises(KeyboardInterrupt):
        Executor(graph, subscribers=[log]).run({"x": 4}, check=False)
    assert log.lines == ["start graph", "+y", "-y failed", "end ['y']"]


def test_a_subscribers_error_is_not_blamed_on_the_node():
    class Broken(Subscriber):
        def node_start(self, call):
            raise OSError("disk")

    log = Log()
    with pytest.raises(OSError, match="disk"):
        Executor(single(), subscribers=[log, Broken()]).run({"x": 1})
    assert log.lines == ["start graph", "+y", "-y unfinished", "end []"]


def switched():
    graph = Graph()
    graph.input("which")
    graph.switch("switch", "which", ["a", ["b"], "c"], priority=0)
    for name in "abc":
        graph.add(name, str, attrs={"object": name}, priority=1)
        graph.add(f"{name}2", double, name, priority=1)
    graph.merge("merge", ["a2", "b2", "c2"], priority=2)
    graph.add("index", int, "switch", priority=3)
    return Executor(graph)


@pytest.mark.parametrize(
    ("selector", "branch"),
    [
        (True, "a"),
        (False, "b"),
        (np.array([True]), "a"),
        (0, "a"),
        (np.uint8(1), "b"),
        (2, "c"),
        (3, "c"),
        (-2, "c"),
        (10**30, "c"),
    ],
)
def test_a_switch_runs_one_branch_and_a_merge_takes_it(selector, branch):
    result = switched().run({"which": selector})
    assert result.order == ["switch", branch, f"{branch}2", "merge", "index"]
    assert (result["merge"], result["index"]) == (branch * 2, "abc".index(branch))


def test_a_switch_decides_afresh_in_each_run():
    executor = switched()
    assert [executor.run({"which": n})["merge"] for n in (0, 1, 0)] == ["aa", "bb", "aa"]


@pytest.mark.parametrize("selector", [0.5, "a", [0, 1], None])
def test_a_selector_must_be_one_boolean_or_integer(selector):
    with pytest.raises(NodeError, match="not one boolean or integer"):
        switched().run({"which": selector})


def test_a_merge_runs_once_on_the_first_predecessor_that_succeeds():
    graph = single(boom)
    graph.add("late", lambda: "late", priority=2)
    graph.add("early", lambda: "early", priority=1)
    graph.merge("merge", ["y", "late", "early"], priority=3)
    result = Executor(graph).run({"x": 0}, check=False)
    assert (result.order, result["merge"]) == (["y", "early", "late", "merge"], "early")


def gated(kernel):
    graph = single(kernel, requests="watcher")
    graph.add("left", double, "y", priority=1)
    graph.add("right", plus, ["y", "y"], priority=1)
    return Executor(graph)


def test_a_node_can_rewrite_its_own_watcher():
    def gate(x, watcher):
        assert watcher == ["left", "right"]
        watcher.remove(x)
        return x

    executor = gated(gate)
    assert executor.run({"x": "left"}).order == ["y", "right"]
    assert executor.run({"x": "right"}).order == ["y", "left"]


def test_a_watcher_cannot_gain_a_stranger():
    with pytest.raises(NodeError, match="watcher is 'z', but must be a successor: left, right"):
        gated(lambda x, watcher: watcher.append("z")).run({"x": 0})


def test_the_arguments_are_the_tensors_and_then_four_extras():
    seen = {}

    class Spy(Subscriber):
        def node_end(self, call):
            seen["arguments"] = call.arguments

    def kernel(x, workspace, **extras):
        seen.update(extras)
        return "p", "q"

    graph = single(kernel, stream=5, outputs=2, workspace=8, requests=[-1, -2, "events", -4])
    Executor(graph, subscribers=[Spy()], allocator=bytearray, events="E", notifies="N").run(
        {"x": 7}
    )
    arguments = seen.pop("arguments")
    assert seen == {"stream": 5, "allocator": bytearray, "events": "E", "notifies": "N"}
    assert list(arguments)[:3] == [7, "p", "q"]
    assert (len(arguments), arguments[3].nbytes) == (8, 8)
    assert list(arguments)[4:] == [arguments[k] for k in (-1, -2, -3, -4)] == list(seen.values())
    assert [extra.position(10) for extra in Extra] == [6, 7, 8, 9]


def test_several_outputs_have_numbered_names():
    graph = single(lambda x: divmod(x, 5), outputs=2)
    graph.add("z", lambda rest, both: (rest, both), ["y:1", "y"], priority=0)
    assert Executor(graph).run({"x": 17})["z"] == (2, (3, 2))
    with pytest.raises(NodeError, match="returned one int, but outputs=2") as caught:
        Executor(single(outputs=2)).run({"x": 1})
    assert caught.value.code == 100022


def test_values_that_are_no_output_are_freed_once_read():
    alive = []

    def kernel(x):
        alive.append(weakref.ref(out := x + 1))
        assert sum(ref() is not None for ref in alive) <= 2
        return out

    graph = Graph(outputs="n5")
    graph.input("n0")
    for number in range(1, 6):
        graph.add(f"n{number}", kernel, f"n{number - 1}", priority=0)
    assert dict(Executor(graph).run({"n0": np.zeros(1)})) == {"n5": 5}


def cycle(graph):
    graph.add("a", plus, ["y", "c"], priority=0)
    graph.add("b", double, "a", priority=0)
    graph.add("c", double, "b", priority=0)


def merge_as_branch(graph):
    graph.switch("s", "x", [graph.merge("m", ["y"]), []])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cycle, "cycle, (a -> b -> c -> a|b -> c -> a -> b|c -> a -> b -> c)"),
        (lambda g: g.add("a", double, "a"), "cycle, a -> a"),
        (lambda g: g.add("a", double, "yy"), "'a' needs 'yy', which the graph lacks. Did you mean"),
        (lambda g: g.add("a", double, "y:1"), "'a' needs 'y:1'"),
        (lambda g: g.add("a", list, after="z"), "'a' needs 'z'"),
        (lambda g: g.add("y", list), "name is 'y', but must be new"),
        (lambda g: g.add("x", list), "name is 'x', but must be new"),
        (lambda g: g.input("y"), "name is 'y', but must be new"),
        (lambda g: (g.add("a", list, outputs=2), g.input("a:1")), "is a name and an output"),
        (lambda g: g.input("w"), "input 'w' is None, but must be given"),
        (lambda g: g.input("w", "count"), "'count', but must be one CountBatch or one TimeBatch"),
        (lambda g: g.input("w", [CountBatch(1)] * 2), "one CountBatch or one TimeBatch"),
        (lambda g: g.switch("s", "x", ["y", "z"]), "'s' leads to 'z'"),
        (lambda g: g.switch("s", "x", ["y"]), "two or more"),
        (merge_as_branch, "cannot begin a branch"),
        (lambda g: g.merge("m", []), "at least one"),
        (lambda g: g.add("a", 3), "is 3, but must be callable"),
        (lambda g: g.add("a", list, [1]), r"inputs is \[1\], but must be a name"),
        (lambda g: g.add("a", list, priority=2**63), "priority is 9223372036854775808, but"),
        (lambda g: g.add("a", list, stream=-1), "stream is -1, but must be an integer from 0"),
        (lambda g: g.add("a", list, workspace=-1), "workspace is -1"),
        (lambda g: g.add("a", list, requests=[-5]), "request is -5, but must be an extra"),
        (lambda g: g.add("a", list, attrs={1: 2}), "name is 1, but must be a string"),
        (lambda g: g.add("a", list, attrs={"stream": 1}, requests=-1), "also asks"),
    ],
)
def test_a_bad_graph_is_refused_before_anything_runs(spoil, words):
    ran = []
    graph = single(ran.append)
    with pytest.raises(AdumpError, match=words) as caught:
        Executor((spoil(graph), graph)[1]).run({"x": 1})
    assert (caught.value.code, ran) == (100000, [])


def test_an_undeclared_input_is_refused():
    with pytest.raises(AdumpError, match="name is 'z', but must be one that the graph declares: x"):
        Executor(single()).run({"x": 1, "z": 2})
