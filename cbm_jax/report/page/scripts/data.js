// The page's data, unpacked. `content.py` writes it.

function unpack(text, Type = Float32Array) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Type(bytes.buffer);
}

const range = (length) => Array.from({ length }, (_, i) => i);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sigmoid = (logit) => 1 / (1 + Math.exp(-logit));
const rowOf = (array, row, width) => array.subarray(row * width, (row + 1) * width);

/** Dense, or in compressed rows. */
class Matrix {
  constructor({ height, width, values, columns, starts }) {
    Object.assign(this, { height, width, values: unpack(values) });
    this.starts = starts && unpack(starts, Int32Array);
    this.columns = starts ? unpack(columns, Int32Array) : Int32Array.from(range(width));
  }

  row(row) {
    if (!this.starts) return [this.columns, rowOf(this.values, row, this.width)];
    const ends = this.starts.subarray(row, row + 2);
    return [this.columns.subarray(...ends), this.values.subarray(...ends)];
  }

  at(row, column) {
    const [columns, values] = this.row(row);
    return values[columns.indexOf(column)] ?? 0;
  }

  /** The product with `vector`, plus `offset`. A dense matrix visits only the non-zero inputs. */
  affine(vector, offset) {
    const used = this.starts ? null : this.columns.filter((column) => vector[column] !== 0);
    return Float64Array.from(offset, (total, row) => {
      const [columns, values] = this.row(row);
      if (used) for (const column of used) total += values[column] * vector[column];
      else for (let i = 0; i < columns.length; i++) total += values[i] * vector[columns[i]];
      return total;
    });
  }
}

const content = JSON.parse(document.getElementById("content").textContent);
const { metrics, classes, concepts, images } = content;

/** The page of `cbm serve` has one photo, whose true class nobody knows, and no other sections. */
const isServed = "perImage" in content;

/** Sparse heads, the dense head, or a gated model's levels. */
const heads = content.heads.map((head) => ({
  ...head,
  weights: new Matrix(head.weights),
  bias: unpack(head.bias),
  ...Object.fromEntries(Object.entries(head.calibration).map(([k, text]) => [k, unpack(text)])),
  isSparse: /^\d+$/.test(head.key),
}));
const headOf = (key) => heads.find((head) => head.key === key);
const calibrated = (head, logit, label) => head.scale[0] * logit + head.shift[label];
const isUnfamiliar = (image) => content.unfamiliar.images?.[image];
const levelOf = (concept) => heads.findLast((head) => head.first <= concept);

const measureOf = (name) => concepts.measures.find(({ key }) => key === name)?.values;
const positives = measureOf("train_positives");
const isRare = (concept) => positives?.[concept] <= content.rare;

/** A class's non-zero weights, the largest by size first. */
function weightsOfClass(head, label) {
  const [columns, values] = head.weights.row(label);
  return Array.from(columns, (column, i) => ({ concept: head.first + column, weight: values[i] }))
    .filter(({ weight }) => weight !== 0)
    .sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
}

const weightOf = (head, label, concept) => head.weights.at(label, concept - head.first);

/** For each concept, how many classes use it and their weights' total size. */
function usage(head) {
  if (head.usage) return head.usage;
  const [count, size] = [0, 1].map(() => new Float64Array(concepts.names.length));
  for (const label of classes.keys()) {
    const [columns, values] = head.weights.row(label);
    values.forEach((weight, i) => {
      count[head.first + columns[i]] += weight !== 0;
      size[head.first + columns[i]] += Math.abs(weight);
    });
  }
  return (head.usage = { count, size });
}

const trueLabels = content.truth && unpack(content.truth, Int8Array);
let places = content.places && unpack(content.places.percents, Int8Array);

/** Whether a concept is true of an image, or undefined if nobody has said. */
function truthOf(image, concept) {
  const label = trueLabels?.[image * concepts.names.length + concept];
  return label >= 0 ? label > 0 : undefined;
}

/** The `point` where a located model sees a concept in an image, or the `cause` of none. */
function placeOf(image, concept) {
  if (!places) return {};
  const [x, y] = rowOf(places, image * concepts.names.length + concept, 2);
  return x < 0 ? { cause: content.places.causes[-x] } : { point: [x / 100, y / 100] };
}
