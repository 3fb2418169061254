// How far a member is from the fleet's median, allowing for coverage and for sampling noise.
/** @import { Measure, Span } from "./types.js" */
import { coverage, members } from "./data.js";
import { sumByMember } from "./sums.js";

/** The members of each group. */
const peerGroups = [...Map.groupBy(members.keys(), (member) => members[member].group).values()];

/** @param {Float64Array} values Which it sorts. */
export function median(values) {
  values.sort();
  return values.length ? (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2 : 0;
}

/** @param {Float64Array} values */
export const total = (values) => values.reduce((sum, value) => sum + value, 0);

/**
 * For how long each member measured the event within a span of bins.
 * @param {Measure} measure
 * @param {Span} span
 */
export function coveredIn(measure, span) {
  const [covered] = sumByMember(coverage, span, [0]);
  for (const member of measure.absent) covered[member] = 0;
  return covered;
}

/**
 * What each member would have at the median rate of its group, in the time that it covered.
 * @param {Float64Array} values
 * @param {Float64Array} covered
 */
export function atMedianRate(values, covered) {
  const expected = new Float64Array(values.length);
  const rates = new Float64Array(values.length);
  for (const group of peerGroups) {
    let count = 0;
    for (const member of group) if (covered[member] > 0) rates[count++] = values[member] / covered[member];
    const rate = median(rates.subarray(0, count));
    for (const member of group) expected[member] = rate * covered[member];
  }
  return expected;
}

/**
 * @typedef {object} Difference
 * @property {number} member
 * @property {number} value
 * @property {number} expected
 * @property {number} level From -3, far less, to 3, far more. Zero is within the noise.
 */

/**
 * @param {Measure} measure
 * @param {Float64Array} values
 * @param {Float64Array} covered
 */
export function differences(measure, values, covered) {
  const expected = atMedianRate(values, covered);
  /** @param {number} member */
  const distance = (member) => Math.abs(values[member] - expected[member]);

  /**
   * The most distant of some members. The more there are, the further chance alone takes one.
   * @param {number[]} among
   * @returns {Difference}
   */
  return (among) => {
    const member = among.reduce((worst, next) => (distance(next) > distance(worst) ? next : worst));
    const larger = Math.max(values[member], expected[member]);
    const deviations = 2.5 + Math.sqrt(Math.log(among.length));
    const share = distance(member) / larger;
    const isClear = share > 0.02 && distance(member) > deviations * Math.sqrt(measure.grain * larger);
    const size = !isClear ? 0 : share < 0.2 ? 1 : share < 0.5 ? 2 : 3;
    const level = values[member] < expected[member] ? 0 - size : size;
    return { member, value: values[member], expected: expected[member], level };
  };
}

/**
 * All members in order, in at most so many runs of nearly equal length.
 * @param {number} most
 */
export function runsOfMembers(most) {
  const runs = Math.min(most, members.length);
  return [...Map.groupBy(members.keys(), (member) => Math.floor((member * runs) / members.length)).values()];
}
