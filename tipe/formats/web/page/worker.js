// Runs the model off the page's thread. The first message is the module's text, and each later one a picture.

let model;

async function answer(message) {
  if (model) return model.predictImage(message, { top: 5 }).finally(() => message.close?.());
  const { load } = await import(URL.createObjectURL(new Blob([message], { type: "text/javascript" })));
  model = await load();
  return { preparation: model.preparation };
}

self.onmessage = ({ data }) => {
  answer(data).then(
    (result) => self.postMessage({ result }),
    (error) => self.postMessage({ error: error.message }),
  );
};
