"""Draws a plan in Graphviz's DOT language, with a box around each launch."""

from kernelcache.jitting.planning.memory import Buffer
from kernelcache.jitting.planning.plan import Matmul, Plan


def to_dot(plan: Plan, name: str) -> str:
    """Returns the plan as the source of a digraph called `name`."""
    lines = [f"digraph {_quoted(name)} {{", '  node [shape=box, style=rounded, fontname="Helvetica"];']
    edges = []
    # The drawn node that last gave each buffer its contents.
    sources: dict[int, str] = {}
    terminals = []

    def source_of(buffer: Buffer) -> str:
        if buffer.index not in sources:
            sources[buffer.index] = f"given{buffer.index}"
            terminals.append(_node(sources[buffer.index], buffer.name or "constant", buffer, "ellipse"))
        return sources[buffer.index]

    for number, step in enumerate(plan.computing_steps):
        kind = "library call" if isinstance(step, Matmul) else "fused kernel"
        lines += [f"  subgraph cluster_{number} {{", f'    label="{number + 1}: {kind}";']
        for position, task in enumerate(step.tasks):
            node, buffer = f"op{number}_{position}", task.write.frame.buffer
            edges += [f"  {source_of(read.frame.buffer)} -> {node};" for read in task.read_accesses]
            lines.append("  " + _node(node, f"{task.op} {buffer.name}".strip(), buffer, "box"))
            sources[buffer.index] = node
        lines.append("  }")
    for position, view in enumerate(plan.outputs):
        edges.append(f"  {source_of(view.buffer)} -> result{position};")
        shaped = Buffer(0, view.shape, view.buffer.dtype)
        terminals.append(_node(f"result{position}", f"result {position}", shaped, "ellipse"))
    return "\n".join([*lines, *terminals, *edges, "}", ""])


def _node(node: str, title: str, buffer: Buffer, shape: str) -> str:
    label = _quoted(f"{title}\n{buffer.dtype}{list(buffer.shape)}")
    return f"  {node} [label={label}, shape={shape}];"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n") + '"'
