// The list of attempts, a page at a time. Campaign text only ever becomes text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 25;
const KINDS = { all: "All", win: "Wins", "near-miss": "Near-misses", trap: "Traps", rejected: "Rejected" };
const DIFF_CLASSES = { "+": "added", "-": "removed", "@": "place" };
const state = { kind: "all", page: 0, opened: null };
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
    const made = document.createElement(tag);
    if (className) made.className = className;
    for (const child of children) made.append(child);
    return made;
}

// Its contents are made when it is first opened.
function folded(summary, contents, open = false) {
    const details = element("details", "", element("summary", "", ...summary));
    const fill = () => details.open && details.children.length === 1 && details.append(...contents());
    details.addEventListener("toggle", fill);
    details.open = open;
    fill();
    return details;
}

function table(headers, rows) {
    const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
    return element("table", "", row("th", headers), ...rows.map((cells) => row("td", cells)));
}

function files(listed, firstOpen) {
    const one = ([name, text], index) => folded([name], () => [element("pre", "", data.texts[text])], firstOpen && !index);
    return listed.map(one);
}

function diff(text) {
    const shown = element("pre", "diff");
    for (const line of (text || "No change.").split("\n")) shown.append(element("span", DIFF_CLASSES[line[0]], line));
    return shown;
}

function particulars(attempt) {
    const parts = [];
    const times = attempt.times.map((time, shape) => [data.shapes[shape], time, attempt.won.includes(shape) ? "won" : ""]);
    if (times.length) parts.push(table(["shape", "estimate", ""], times.filter(([, time]) => time)));
    if (attempt.profile.length) {
        const kernels = attempt.profile.map(([shape, ...rest]) => [data.shapes[shape], ...rest]);
        parts.push(folded(["Profile"], () => [table(["shape", "kernel", "launches", "time"], kernels)]));
    }
    const source = data.sources[attempt.number];
    if (!source) {
        const command = `kernelarc brief DIR --agent me --show ${attempt.number}`;
        return [...parts, element("p", "quiet", "Its source did not fit in this report: ", element("code", "", command))];
    }
    if ("diff" in source) parts.push(folded([`Changes from #${attempt.parent}`], () => [diff(data.texts[source.diff])], true));
    return [...parts, ...files(source.files, false)];
}

function row(attempt) {
    const summary = [
        element("span", "number", `#${attempt.number}`),
        element("span", `kind ${attempt.kind}`, attempt.kind),
        element("span", "what", element("b", "", attempt.agent), ` ${attempt.hypothesis}`, element("small", "", attempt.reason)),
        element("span", "number", attempt.speedup ? `up to ${attempt.speedup.toFixed(2)}x eager` : ""),
    ];
    const made = folded(summary, () => particulars(attempt), attempt.number === state.opened);
    made.id = `attempt-${attempt.number}`;
    return made;
}

function ofKind(kind) {
    return data.attempts.filter((attempt) => kind === "all" || attempt.kind === kind);
}

function show(changes) {
    Object.assign(state, { page: 0, opened: null }, changes);
    const words = byId("words").value.toLowerCase().split(/\s+/);
    const found = ofKind(state.kind).filter((attempt) => {
        const text = `#${attempt.number} ${attempt.agent} ${attempt.hypothesis} ${attempt.reason}`.toLowerCase();
        return words.every((word) => text.includes(word));
    });
    const first = state.page * PAGE, shown = found.slice(first, first + PAGE);
    byId("rows").replaceChildren(...shown.map(row));
    byId("place").textContent = found.length ? `${first + 1} to ${first + shown.length} of ${found.length}` : "None";
    byId("earlier").disabled = !first;
    byId("later").disabled = first + PAGE >= found.length;
    for (const button of byId("kinds").children) button.ariaPressed = button.value === state.kind;
}

function follow(hash) {
    const number = Number(/^#attempt-(\d+)$/.exec(hash)?.[1]);
    if (!data.attempts[number]) return;
    byId("words").value = "";
    show({ kind: "all", page: Math.floor(number / PAGE), opened: number });
    byId(`attempt-${number}`).scrollIntoView();
}

for (const [kind, title] of Object.entries(KINDS)) {
    const button = element("button", "", `${title} ${ofKind(kind).length}`);
    button.value = kind;
    button.addEventListener("click", () => show({ kind }));
    byId("kinds").append(button);
}
byId("words").addEventListener("input", () => show({}));
byId("earlier").addEventListener("click", () => show({ page: state.page - 1 }));
byId("later").addEventListener("click", () => show({ page: state.page + 1 }));
// A second click on one link changes no hash.
document.addEventListener("click", (event) => follow(event.target.hash ?? ""));
window.addEventListener("hashchange", () => follow(location.hash));
byId("result")?.append(...files(data.result, true));
show({});
follow(location.hash);
