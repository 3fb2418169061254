// The heading, the verdict, and its findings.
/** @import { Finding } from "./types.js" */
import { axis, measures, members, summary } from "./data.js";
import { button, byId, fill, make, noteItem, withCode } from "./dom.js";
import { between, counted, duration } from "./format.js";
import { NOTHING_SELECTED, select, state, watch } from "./state.js";

const FIRST_FINDINGS = 4;

const STATUS_NAMES = new Map([["balanced", "Balanced"], ["outliers", "Outliers"], ["uneven", "Uneven"], ["stuck", "Stuck"], ["inconclusive", "Inconclusive"]]);

/** The members that have a finding, worst first. */
export const flagged = [...new Set(summary.verdict.findings.flatMap((finding) => finding.member ?? []))];

/** @param {Finding} finding */
function showFinding(finding) {
  const measure = measures.find(({ event }) => event === finding.event) ?? measures[0];
  const isInStacks = measure.stacks.tree.name.includes(finding.function ?? "");
  const lens = finding.function !== null && isInStacks ? "function" : "work";
  select({ ...NOTHING_SELECTED, measure, member: finding.member, function: finding.function, time: finding.span, lens });
}

/**
 * The excess as a bar, with its confidence interval as a whisker. All findings share a scale.
 * @param {NonNullable<Finding["excess"]>} excess
 */
function excessFigure({ ns, low_ns, high_ns }) {
  const scale = 100 / Math.max(1, ...summary.verdict.findings.map(({ excess }) => excess?.high_ns ?? 0));
  const [bar, whisker] = [make("span", { class: "bar" }), make("span", { class: "whisker" })];
  const low = Math.max(0, low_ns);
  bar.style.width = `${ns * scale}%`;
  whisker.style.left = `${low * scale}%`;
  whisker.style.width = `${(high_ns - low) * scale}%`;
  return make(
    "span",
    { class: "excess" },
    make("strong", {}, `+${duration(ns)}`),
    make("span", { class: "track" }, bar, whisker),
    make("small", {}, `${duration(low)} to ${duration(high_ns)}`),
  );
}

/**
 * @param {Finding} finding
 * @param {number} index
 */
function findingRow(finding, index) {
  const isShown = state.member === finding.member && state.function === finding.function && state.time === finding.span;
  const path = finding.function === null ? "" : [...finding.callers, finding.function].join(" › ");
  const heading = make(
    "span",
    { class: "heading" },
    finding.member !== null && make("strong", {}, members[finding.member].name),
    finding.function !== null && make("code", { title: path }, finding.function),
    make("span", { class: "tag" }, finding.title),
    finding.cause !== null && make("span", { class: "tag cause" }, `Cause: ${finding.cause}`),
    finding.excess && make("span", { class: "tag" }, finding.span ? between(finding.span) : "Throughout"),
  );
  // Do not repeat the verdict's own sentence.
  const isRepeated = summary.verdict.sentence.startsWith(finding.sentence);
  const sentence = make("span", { class: "sentence" }, isRepeated ? path : finding.sentence);
  const words = make("span", { class: "words" }, heading, sentence, finding.advice !== null && make("span", { class: "advice" }, ...withCode(finding.advice)));
  const attributes = { class: "finding", "aria-pressed": isShown, "data-key": index };
  const toggle = () => (isShown ? select(NOTHING_SELECTED) : showFinding(finding));
  return make("li", {}, button(attributes, toggle, words, finding.excess && excessFigure(finding.excess)));
}

export function startVerdict() {
  const { verdict, nodes } = summary;
  const facts = [
    `${summary.by === "rank" ? `${counted(members.length, "rank")} on ` : ""}${counted(nodes.length, "node")}`,
    duration(axis.duration_ns),
    counted(nodes.reduce((sum, node) => sum + node.samples, 0), "sample"),
    `${new Date(summary.started_ms).toISOString().slice(0, 16).replace("T", " ")} UTC`,
  ];
  byId("recording").textContent = summary.recording;
  fill(byId("facts"), facts.map((fact) => make("li", {}, fact)));
  byId("verdict").dataset.status = verdict.status;
  byId("status").textContent = STATUS_NAMES.get(verdict.status) ?? verdict.status;
  byId("sentence").textContent = verdict.sentence;
  fill(byId("verdict-notes"), verdict.notes.map(noteItem));

  let shown = FIRST_FINDINGS;
  const draw = () => fill(byId("findings"), verdict.findings.slice(0, shown).map(findingRow));
  const more = byId("more-findings");
  more.hidden = verdict.findings.length <= shown;
  more.textContent = `Show all ${counted(verdict.findings.length, "finding")}`;
  more.addEventListener("click", () => {
    shown = Infinity;
    draw();
    byId("findings").querySelectorAll("button")[FIRST_FINDINGS].focus();
    more.hidden = true;
  });
  watch(["member", "function", "time"], draw);
}
