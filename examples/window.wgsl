struct Corner {
    @builtin(position) position: vec4<f32>,
    @location(0) place: vec2<f32>,
    // Tokens in the high half, milliseconds in the low.
    @location(1) @interpolate(flat) state: u32,
}

@vertex
fn cover(@builtin(vertex_index) index: u32, @builtin(instance_index) state: u32) -> Corner {
    let place = vec2(f32(index & 1u), f32(index >> 1u)) * 4.0 - 1.0;
    return Corner(vec4(place, 0.0, 1.0), place, state);
}

@fragment
fn paint(corner: Corner) -> @location(0) vec4<f32> {
    let turn = f32(corner.state & 0xffffu) / 65536.0 * 20.0 * 6.2831853;
    let angle = atan2(corner.place.y, corner.place.x);
    let twist = cos(1.5 * angle + turn);
    let band = step(abs(length(corner.place) - 0.5), 0.02 + 0.1 * abs(twist));
    let colour = band * mix(vec3(0.1, 0.3, 0.9), vec3(0.9, 0.4, 0.1), twist * twist);

    let pixel = vec2<u32>(corner.position.xy);
    let cell = pixel / 20u;
    let tokens = corner.state >> 16u;
    let is_token = (cell.x < 32u) && (cell.y * 32u + cell.x < tokens) && all(pixel % 20u >= vec2(4u));
    return vec4(select(colour + 0.01, vec3(0.2, 0.8, 0.4), is_token), 1.0);
}
