// Runs the model off the page's thread. The first message is the module's text. Each later one is pixels, or null to
// stop the work on the last. In a page from a file, WebKit lets a worker neither import nor read a blob.

let model;
let job;

async function answer(message) {
  if (model) {
    job = new AbortController();
    const onProgress = (progress) => self.postMessage({ progress });
    return model.predictImage(message, { top: 5, signal: job.signal, onProgress });
  }
  model = await new Function(`"use strict"; ${message.replace(/^export /m, "")}; return load();`)();
  return { preparation: model.preparation };
}

self.onmessage = ({ data }) => {
  if (data === null) return job?.abort();
  answer(data).then(
    (result) => self.postMessage({ result }),
    (error) => self.postMessage({ error: error.message }),
  );
};
