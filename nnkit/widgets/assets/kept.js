// Puts an output right in a JupyterLab or Notebook page that missed its update, as one does after a reload.

// Other hosts give a widget no notebook, and have nothing to put right.
function placesOf(model) {
  const cells = [...(model.widget_manager?.context?.model?.cells ?? [])];
  const all = cells.flatMap(({ outputs }) =>
    Array.from({ length: outputs?.length ?? 0 }, (_, at) => ({
      outputs,
      at,
      ...outputs.get(at).metadata.nnkit,
    })),
  );
  return all.filter(({ key }) => key === model.get("key"));
}

function initialize({ model }) {
  const staleFor = (latest) => placesOf(model).filter(({ edition }) => edition < latest);
  const check = () => staleFor(model.get("edition")).length && model.send({});
  model.on("change:edition", check);
  model.on("msg:custom", (output) => {
    for (const { outputs, at } of staleFor(output.metadata.nnkit.edition))
      outputs.set(at, { output_type: "display_data", ...output });
  });
  check();
}

export default { initialize };
