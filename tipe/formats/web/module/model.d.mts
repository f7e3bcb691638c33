/** RGBA bytes, row by row, as in an ImageData. */
export interface Pixels {
  width: number;
  height: number;
  data: Uint8ClampedArray | Uint8Array;
}

/** How an image becomes the input. */
export interface Preparation {
  channels: number;
  height: number;
  width: number;
  resize: "stretch" | "crop" | "pad" | "tile";
  crop: number;
  interpolation: "bilinear" | "bicubic" | "nearest" | "lanczos";
  digit: boolean;
  layout: "NCHW" | "NHWC";
  /** The values that become 0 and 1 in an image of over 8 bits. A browser cannot read those: use `predict`. */
  scale: [number, number] | null;
  /** The RGB colour to pad with, if it is not grey. */
  background: [number, number, number] | null;
  /** What an image is scaled by before it is cut into tiles. */
  zoom: number;
}

/** The record that `tipe predict --json` prints, and what lies behind it. */
export interface Prediction {
  /** classify: the winning class, and its probability. */
  label?: string;
  probability?: number;
  /** multilabel: the labels that apply. */
  labels?: string[];
  /** classify and multilabel: the likeliest, in falling order. */
  top?: { label: string; probability: number }[];
  /** True if the image is like nothing in training. Only classify has it when false. */
  unfamiliar?: boolean;
  /** How unlike the training images it is. Above 1, it is unfamiliar. */
  unfamiliarity?: number;
  /** regress: each target's value. */
  values?: Record<string, number>;
  /** segment: each pixel's class number, the image tinted by them, and each class's share of the pixels. */
  mask?: { width: number; height: number; data: Uint8Array };
  overlay?: Pixels;
  /** segment: the colours of the legend, by class number. */
  palette?: ([number, number, number] | null)[];
  shares?: Record<string, number>;
  /** detect: the boxes as [left, top, right, bottom] in the image's pixels, best first; `overlay` has them drawn. */
  boxes?: { label: string; score: number; box: [number, number, number, number] }[];
  counts?: Record<string, number>;
  /** detect: why the counts may be wrong, if there is a reason. */
  doubt?: string;
  /** keypoints: each point in the image's pixels, or null if it is not visible; `overlay` has them drawn. */
  points?: Record<string, { x: number; y: number; score: number } | null>;
  /** segment, detect and keypoints: each class's colour in the overlay, or null if it has none. */
  legend?: Record<string, [number, number, number] | null>;
  /** What `predict` gives; not for segment and detect, which may run many tiles. */
  output?: Float32Array;
  /** The image as the model saw it. */
  seen: Pixels;
  /** The network's time, without the preparation. */
  milliseconds: number;
}

export interface Options {
  /** How many of the likeliest to give. */
  top?: number;
  /** Between the tiles of a large image: what stops the work, and what is told the share that is done. */
  signal?: AbortSignal;
  onProgress?: (share: number) => void;
}

export interface Model {
  readonly task: "classify" | "multilabel" | "regress" | "segment" | "detect" | "keypoints";
  /** The name of each output, if the model has names. */
  readonly classes: string[] | null;
  /** One sample's shape, or a list of shapes if there are several inputs. */
  readonly inputShape: number[] | number[][];
  readonly outputShape: number[] | number[][];
  /** Null if the model takes no images. */
  readonly preparation: Preparation | null;
  /** One sample, with pixels from 0 to 1; bytes are divided by 255. Several inputs or outputs follow one another. */
  predict(floats: ArrayLike<number>): Float32Array;
  /** Prepares an image as `tipe predict` does, and runs it. Outside a browser it takes only Pixels. */
  predictImage(source: ImageBitmapSource | Pixels, options?: Options): Promise<Prediction>;
}

/** Unpacks the weights. Each call gives a model with memory of its own. */
export function load(): Promise<Model>;
