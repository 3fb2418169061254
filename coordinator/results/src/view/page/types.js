// What the Rust side writes. Times are nanoseconds from the recording's start.

/** @typedef {[start: number, end: number]} Span */

/**
 * @typedef {object} Member A node, or a rank of a job.
 * @property {string} name
 * @property {string} node
 * @property {string | null} group Members are compared only within one.
 * @property {Span[]} gaps Where others were sampled and it was not.
 * @property {Span[]} gated Where it was sampled only while its program had resumed itself.
 */

/**
 * @typedef {object} Finding
 * @property {number} member
 * @property {string | null} kind Null for a counter.
 * @property {string} sentence
 * @property {string | null} function
 * @property {string[]} callers Outermost first.
 * @property {Span | null} span Null if it held throughout.
 * @property {{ns: number, low_ns: number, high_ns: number} | null} excess Null for a counter.
 */

/**
 * @typedef {object} NodeQuality
 * @property {string} node
 * @property {string} status
 * @property {string | null} reason
 * @property {number} covered_ns
 * @property {number | null} clock_error_ns
 * @property {number} samples
 * @property {number} lost_samples
 * @property {number | null} whole_stacks From 0 to 1.
 * @property {number | null} exit_code
 */

/**
 * @typedef {object} Event
 * @property {string} event
 * @property {boolean} is_time
 * @property {number} grain The weight of one sample, from which the sampling noise follows.
 * @property {number[]} absent The members that could not measure it.
 */

/**
 * @typedef {object} Summary
 * @property {string} recording
 * @property {string} version
 * @property {string[]} command_line
 * @property {number} started_ms Since the Unix epoch.
 * @property {{duration_ns: number, bin_ns: number, bins: number}} axis
 * @property {"node" | "rank"} by
 * @property {Member[]} members
 * @property {{status: string, sentence: string, findings: Finding[], notes: string[]}} verdict
 * @property {Span[]} pauses
 * @property {{name: string, time_ns: number}[]} marks
 * @property {NodeQuality[]} nodes
 * @property {string[]} notes
 * @property {string[]} coarsened
 * @property {Event[]} events
 */

/**
 * @typedef {object} Tree Frame 0 is the root, and a parent comes before its children.
 * @property {number[]} parent
 * @property {string[]} name
 * @property {string[]} module
 * @property {boolean[]} waiting All of its time is spent waiting in a runtime.
 * @property {boolean[]} folded It stands for frames that were too small to keep.
 */

/**
 * @typedef {object} Cube Weights by member, slice of time, and frame of a tree.
 * @property {Tree} tree
 * @property {number} stride Bins in a slice: a power of two.
 * @property {number} slices
 * @property {Uint32Array} starts The first cell of `member * slices + slice`.
 * @property {Uint32Array} frames Of each cell.
 * @property {Float64Array} weights Of each cell.
 */

/**
 * @typedef {object} Cubes
 * @property {Cube} activity Work and waiting.
 * @property {Cube} functions The same, each with the innermost functions below it.
 * @property {Cube} stacks
 * @property {number} step Bins in the coarsest slice, which a selection of time snaps to.
 */

/** @typedef {Event & Cubes} Measure */

export {};
